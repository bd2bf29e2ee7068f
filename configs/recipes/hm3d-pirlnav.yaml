# In the shape of PIRLNav's imitation stage: a ResNet-50, fine-tuned on augmented frames, and a GRU.
# docs/backbones.md lists every departure. It has not been run on HM3D.
protocol: hm3d-2022
frames:
  rgb: {width: 256, height: 256}
encoders:
  rgb:
    class_path: onav.encoders.Timm
    name: timm/resnet50.a1_in1k
    preprocessing: whole
    size: 256
    output: tokens
backbone: {mode: tuned, learning_rate: 1e-4}
policy:
  class_path: onav.policies.GRU
  inputs:
    - {class_path: onav.policies.FeatureMap, streams: [rgb], width: 512}
    - gps
    - compass
    - goal
    - previous_action
  width: 2048
  layers: 2
  dropout: 0
augmentation: {jitter: [0.4, 0.4, 0.4, 0.4], shift: 0.0625, draw_per: step}
inflection_weight: 3.23
batch_size: 64
window: 200
optimizer: {learning_rate: 1e-3, betas: [0.9, 0.999], epsilon: 1e-5, weight_decay: 0, clip_norm: 0.2}
schedule: {epochs: 25, decay: linear}
precision: auto
validation: {scenes: 4, every_steps: 2500}
step_budget: 1024
loader_workers: 6
