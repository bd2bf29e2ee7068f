# The policy that ships as `furnished`. It learns to act on routes to unseen places and to what the
# segmenter takes for the goal. The segmenter is trained before, and runs ahead.
protocol: hm3d-small
encoders:
  rgb: {class_path: onav.encoders.Segmenter}
  depth: {class_path: onav.encoders.SmallFrames, width: 64, height: 48}
transforms: [{class_path: onav.Routes}]
policy:
  class_path: onav.policies.GRU
  width: 160
  layers: 1
  inputs:
    - previous_action
    - trail
    - {class_path: onav.policies.Vector, streams: [routes], width: 256, relu: true}
  action_head: mlp
  dropout: 0
inflection_weight: 1.5
# A wrong STOP ends the episode, and a missed one costs only a step.
stop_weight: 0.3
batch_size: 16
step_budget: 16384
optimizer: {muon: true, learning_rate: 4e-3, weight_decay: 0.1, clip_norm: 2}
schedule: {steps: 300, warmup_steps: 20, decay: linear}
dagger: {rounds: 3, episodes: 360, expert_probability: 0, lanes: 8}
