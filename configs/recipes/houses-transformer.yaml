# The policy of `onav demo`: it learns to search generated houses in minutes on a CPU.
protocol: hm3d-small
encoders:
  rgb: {class_path: onav.encoders.SmallFrames, width: 32, height: 24}
  depth: {class_path: onav.encoders.SmallFrames, width: 32, height: 24}
packing: {blocked_steps: drop, failed: leave-out}
policy:
  class_path: onav.policies.Transformer
  width: 128
  layers: 1
  heads: 4
  feedforward: 256
  rgb_width: 96
  depth_width: 32
  frame_channels: [32, 48, 64]
  dropout: 0
auxiliary: {categories: 3}
inflection_weight: 1.5
# A wrong STOP ends the episode, and a missed one costs only a step.
stop_weight: 0.15
batch_size: 16
augmentation: {mirror: true}
optimizer: {muon: true, learning_rate: 6e-3, weight_decay: 0.1, clip_norm: 2}
schedule: {epochs: 6, warmup_steps: 30, decay: linear}
