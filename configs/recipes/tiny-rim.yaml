base: tiny-transformer
policy:
  class_path: onav.policies.RIM
  grid: 2
  width: 48
  layers: 1
  heads: 2
  feedforward: 96
  rgb_width: 32
  depth_width: 16
  frame_channels: [8, 16]
  dropout: 0.1
schedule: {steps: 20}
