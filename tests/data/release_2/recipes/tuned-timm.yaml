base: small.yaml
encoders:
  rgb:
    class_path: onav.encoders.Timm
    name: test_efficientnet
    preprocessing: whole
    size: [24, 32]
backbone: {mode: tuned, learning_rate: 0.001, keep_frozen: [model.blocks.*, model.conv_head.*]}
policy: {inputs: [rgb, goal, previous_action]}
