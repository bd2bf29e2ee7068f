# The settings that onav_rim released for its transformer baseline.
base: mp3d-rim
policy:
  class_path: onav.policies.Transformer
  width: 512
  layers: 4
  heads: 8
  feedforward: 2048
  join: concat
  dropout: 0.1
window: 500
schedule: {epochs: 40}
step_budget: 3072
