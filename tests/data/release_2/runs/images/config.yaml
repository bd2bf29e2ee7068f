# Data: datasets/imagenav (0d780d3c67f58914)
# Data: datasets/pointnav (fda9dc68d9fe65b9)
# Precision in use: float32
protocol: protocol.yaml
encoders:
  depth:
    class_path: onav.encoders.SmallFrames
    width: 8
    height: 8
  imagegoal:
    class_path: onav.encoders.SmallFrames
    width: 8
    height: 8
  rgb:
    class_path: onav.encoders.SmallFrames
    width: 8
    height: 8
frames: {}
sensors: {}
packing:
  source: reference_replay
  replay: auto
  failed: keep
  blocked_steps: keep
  overlong: cut
  unknown_actions: leave-out
  inserted_objects: leave-out
policy:
  class_path: onav.policies.GRU
  layers: 1
  step_embedding: none
  width: 8
  inputs:
  - rgb
  - depth
  - goal
  - previous_action
  - pointgoal_with_gps_compass
  - imagegoal
  join: sum
  rgb_width: 4
  depth_width: 4
  frame_channels:
  - 4
  zero_pose: false
  action_head: linear
  dropout: 0.0
backbone:
  mode: ahead
  streams: null
  learning_rate: null
  frozen_steps: 0
  keep_frozen: []
  frames_at_once: 64
goal_vectors: null
auxiliary:
  view: 0.0
  map: 0.0
  categories: 0.0
  segmentation: 0.0
losses: {}
inflection_weight: auto
stop_weight: null
seed: 0
batch_size: 3
window: null
augmentation:
  mirror: false
  pose_noise: 0.0
  text_noise: 0.0
  jitter:
  - 0.0
  - 0.0
  - 0.0
  - 0.0
  shift: 0.0
  crop: 1.0
  blur: 0.0
  draw_per: demonstration
transforms: []
optimizer:
  learning_rate: 0.02
  betas:
  - 0.9
  - 0.98
  epsilon: 0.0001
  weight_decay: 0.01
  clip_norm: 5.0
  muon: false
schedule:
  epochs: 25.0
  steps: 10
  warmup_steps: 0
  decay: none
precision: float32
tf32: false
validation:
  scenes: 0
  demonstrations: 0
  every_steps: 1000
subset:
  fraction: null
  demonstrations: null
  steps: null
  seed: 0
  scenes: null
  without_scenes: []
  goals: null
  without_goals: []
  only_successful: false
dataset_weights: []
dagger:
  rounds: 3
  episodes: null
  expert: frontier
  expert_probability: 0.75
  decay: 0.75
  greedy: false
  temperature: 1.0
  lanes: 8
step_budget: 4096
loader_workers: 1
cache:
  folder: null
  gigabytes: 50.0
kernels: fast
compile: false
gpu_fused_adamw: false
cuda_graphs: false
packed_attention: false
checkpoints:
  every_steps: 2500
  every_minutes: 15.0
  keep: 2
  snapshot_every_steps: null
scoring: null
wandb:
  mode: disabled
  project: onav
  entity: null
  timeout: 60.0
callbacks: []
loggers: []
log_every_n_steps: 1
