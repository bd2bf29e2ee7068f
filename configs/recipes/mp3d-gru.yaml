# The settings that onav_rim released for its GRU baseline.
base: mp3d-rim
policy:
  class_path: onav.policies.GRU
  width: 512
  layers: 2
  join: concat
  dropout: 0.1
window: 500
step_budget: 16384
