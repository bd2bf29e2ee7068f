protocol: protocol.yaml
encoders:
  rgb: {class_path: onav.encoders.SmallFrames, width: 8, height: 8}
  depth: {class_path: onav.encoders.SmallFrames, width: 8, height: 8}
packing: {overlong: cut}
policy:
  class_path: onav.policies.GRU
  inputs: [rgb, depth, goal, previous_action]
  width: 8
  layers: 1
  rgb_width: 4
  depth_width: 4
  frame_channels: [4]
  dropout: 0
batch_size: 3
# A large epsilon keeps Adam from magnifying the rounding of gradients near 0.
optimizer: {learning_rate: 0.02, epsilon: 1e-4}
schedule: {steps: 10, decay: none}
