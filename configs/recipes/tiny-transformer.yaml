# Trains in seconds on any packed dataset, to try the machinery. It will not navigate well.
protocol: hm3d-small
encoders:
  rgb: {class_path: onav.encoders.SmallFrames}
  depth: {class_path: onav.encoders.SmallFrames}
policy:
  class_path: onav.policies.Transformer
  width: 48
  layers: 1
  heads: 2
  feedforward: 96
  rgb_width: 32
  depth_width: 16
  frame_channels: [8, 16]
  dropout: 0.1
batch_size: 8
optimizer: {learning_rate: 2e-3}
schedule: {steps: 50, warmup_steps: 2, decay: none}
