# Trains waypoints for a few steps on any dataset of colour frames with poses, to try the machinery.
# Data with no goals that it can read gets them in hindsight. It will not navigate well.
protocol: hm3d-small
encoders: {}
frames:
  rgb: {}
policy:
  class_path: onav.policies.GRU
  inputs: [rgb, goal]
  width: 48
  layers: 1
  rgb_width: 32
  frame_channels: [8, 16, 16]
  action_head: {class_path: onav.policies.WaypointHead, horizon: 5, hidden: 48}
  dropout: 0
hindsight: {goal: position}
inflection_weight: 1
batch_size: 4
window: 64
step_budget: 256
optimizer: {learning_rate: 2e-3}
schedule: {steps: 20, warmup_steps: 2, decay: none}
