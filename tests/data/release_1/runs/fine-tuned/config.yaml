# Data: datasets/frames (5be5b7b97d5217f2)
# Precision in use: float32
protocol: protocol.yaml
encoders:
  depth:
    class_path: onav.encoders.SmallFrames
    width: 8
    height: 8
  rgb:
    class_path: onav.encoders.SmallFrames
    width: 8
    height: 8
packing:
  source: reference_replay
  replay: auto
  failed: keep
  blocked_steps: drop
  overlong: keep
  unknown_actions: leave-out
  inserted_objects: leave-out
policy:
  class_path: onav.policies.GRU
  layers: 1
  step_embedding: none
  width: 16
  inputs:
  - rgb
  - depth
  - goal
  - previous_action
  - trail
  join: project
  rgb_width: 8
  depth_width: 8
  frame_channels:
  - 4
  zero_pose: false
  action_head: linear
  dropout: 0.1
goal_vectors: null
auxiliary:
  view: 0.0
  map: 0.0
  categories: 0.0
  segmentation: 0.0
inflection_weight: auto
stop_weight: null
seed: 1
batch_size: 3
window: null
augmentation:
  mirror: true
  pose_noise: 0.0
optimizer:
  learning_rate: 0.002
  betas:
  - 0.9
  - 0.98
  epsilon: 1.0e-06
  weight_decay: 0.01
  clip_norm: 5.0
  muon: true
schedule:
  epochs: 25.0
  steps: 50
  warmup_steps: 2
  decay: none
precision: float32
tf32: false
validation:
  scenes: 0
  demonstrations: 0
  every_steps: 1000
step_budget: 4096
loader_workers: 1
compile: false
gpu_fused_adamw: false
checkpoints:
  every_steps: 2500
  every_minutes: 15.0
  keep: 2
  snapshot_every_steps: null
wandb:
  mode: disabled
  project: onav
  entity: null
  timeout: 60.0
