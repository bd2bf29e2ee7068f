base: transformer.yaml
policy:
  class_path: onav.policies.GRU
  width: 128
  layers: 1
  rgb_width: 96
  depth_width: 32
  dropout: 0
schedule: {steps: 1620}
