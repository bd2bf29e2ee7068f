base: tiny-transformer
policy:
  class_path: onav.policies.GRU
  width: 48
  layers: 1
  rgb_width: 32
  depth_width: 16
  frame_channels: [8, 16]
  dropout: 0.1
