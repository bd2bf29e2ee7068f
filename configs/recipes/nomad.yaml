# In the shape of NoMaD: a tuned EfficientNet-B0, a small transformer, goal frames that are hidden
# half the time, and 8 waypoints drawn from noise. docs/waypoints.md lists every departure.
# It has not been trained on NoMaD's data.
protocol: hm3d-small
frames:
  rgb: {width: 96, height: 96}
encoders:
  rgb:
    class_path: onav.encoders.Timm
    name: timm/efficientnet_b0.ra_in1k
    preprocessing: whole
    size: 96
backbone: {mode: tuned, learning_rate: 1e-4}
policy:
  class_path: onav.policies.Transformer
  inputs: [rgb, goal]
  width: 256
  layers: 4
  heads: 4
  feedforward: 1024
  recency: true
  step_embedding: none
  action_head: {class_path: onav.policies.FlowHead, horizon: 8, spacing: 1, hidden: 256}
hindsight: {goal: frame, farthest: 20, hidden: 0.5, when: always}
inflection_weight: 1
batch_size: 8
window: 64
step_budget: 256
optimizer: {learning_rate: 1e-4}
schedule: {epochs: 100, warmup_steps: 1000, decay: cosine}
precision: auto
loader_workers: 4
