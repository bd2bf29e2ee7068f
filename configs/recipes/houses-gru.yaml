# The best recipe for generated houses. It is meant for some 5,000 demonstrations.
base: houses-transformer
policy:
  class_path: onav.policies.GRU
  width: 160
  layers: 1
  inputs: [rgb, depth, goal, previous_action, trail]
  rgb_width: 96
  depth_width: 32
  dropout: 0
batch_size: 32
schedule: {epochs: 7}
