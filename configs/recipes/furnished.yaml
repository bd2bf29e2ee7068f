# The policy that ships as `furnished`. It learns to act on routes to unseen places and to what the
# segmenter takes for the goal. The segmenter is trained before, and runs ahead.
protocol: hm3d-small
encoders:
  rgb: {class_path: onav.encoders.Segmenter}
  depth: {class_path: onav.encoders.SmallFrames, width: 64, height: 48}
# The map learns from a blocked step of an obstacle that the camera missed.
packing: {blocked_steps: keep}
transforms: [{class_path: onav.Routes}]
policy: {class_path: onav.policies.RouteFollower}
inflection_weight: 1
batch_size: 12
step_budget: 16384
# Each worker would map every demonstration again.
loader_workers: 0
optimizer: {learning_rate: 1e-2, weight_decay: 0.05, clip_norm: 2}
schedule: {steps: 1200, warmup_steps: 20, decay: linear}
