# The settings that onav_rim released for Recursive Implicit Maps on MP3D.
# docs/habitat-web.md lists where training with onav departs from that run.
protocol: mp3d-2021
encoders:
  rgb:
    class_path: onav.encoders.Timm
    name: timm/resnet50_clip_gap.openai
    preprocessing: onav_rim  # The paper crops a square, and so loses the sides of the frame.
  depth:
    class_path: onav.encoders.DDPPODepth
    weights: data/ddppo-models/gibson-2plus-resnet50.pth
packing: {blocked_steps: drop}
policy:
  class_path: onav.policies.RIM
  grid: 3
  width: 512
  layers: 4
  heads: 8
  feedforward: 2048
  join: concat
  dropout: 0.1
inflection_weight: 3.477512060914205
learn_failed_stops: true  # onav_rim trains on every replay as it is.
batch_size: 32
window: 200
optimizer: {learning_rate: 3e-4, betas: [0.9, 0.98], epsilon: 1e-6, weight_decay: 0.01, clip_norm: 5}
schedule: {epochs: 25, warmup_steps: 2500, decay: linear}
precision: auto
step_budget: 6400  # 32 whole windows. It takes about 1.2 MB a step in float32.
checkpoints: {snapshot_every_steps: 2500}
