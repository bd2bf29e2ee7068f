# A small RIM with all three auxiliary tasks, for benchmarks/auxiliary.py.
base: houses-transformer
policy:
  class_path: onav.policies.RIM
  grid: 2
  width: 96
  layers: 1
  heads: 4
  feedforward: 128
  rgb_width: 64
  depth_width: 32
  frame_channels: [32, 48, 64]
  dropout: 0
auxiliary: {view: 2, map: 10, categories: 3}
window: 24
batch_size: 8
schedule: {epochs: 5}
validation: {scenes: 5}
