# The policy of `onav demo`: it learns to search generated houses in minutes on a CPU.
protocol: hm3d-small
encoders:
  rgb: {class_path: onav.encoders.SmallFrames, width: 32, height: 24}
  depth: {class_path: onav.encoders.SmallFrames, width: 32, height: 24}
# Blocked steps stay in, since they show how to get off a wall.
packing: {failed: leave-out}
policy:
  class_path: onav.policies.Transformer
  width: 128
  layers: 2
  heads: 4
  feedforward: 192
  recency: true
  step_embedding: none
  inputs: [rgb, depth, goal, previous_action, trail]
  rgb_width: 96
  depth_width: 32
  dropout: 0
auxiliary: {segmentation: 3}
inflection_weight: 1.5
# A wrong STOP ends the episode, and a missed one costs only a step.
stop_weight: 0.3
batch_size: 16
augmentation: {mirror: true}
optimizer: {muon: true, learning_rate: 6e-3, weight_decay: 0.1, clip_norm: 2}
schedule: {epochs: 4, warmup_steps: 30, decay: linear}
