# In the shape of SPOC: the goal attends over a frozen SigLIP's patch tokens, under a causal
# transformer. docs/backbones.md lists every departure. It has not been run on HM3D.
protocol: hm3d-2022
frames:
  rgb: {width: 224, height: 224}
encoders:
  rgb:
    class_path: onav.encoders.Transformers
    name: google/siglip-base-patch16-224
    output: tokens
    grid: [7, 12]
backbone: {mode: frozen}
policy:
  class_path: onav.policies.Transformer
  inputs:
    - class_path: onav.policies.PatchAttention
      streams: [rgb]
      width: 512
      layers: 3
      heads: 8
      patches_attend: true
    - goal
    - previous_action
  width: 512
  layers: 3
  heads: 8
  feedforward: 2048
augmentation: {jitter: [0.4, 0.4, 0.2, 0.05], crop: 0.9, blur: 2}
inflection_weight: 1
batch_size: 64
optimizer: {learning_rate: 2e-4, betas: [0.9, 0.999], epsilon: 1e-8, clip_norm: null}
schedule: {epochs: 25, decay: none}
precision: auto
validation: {scenes: 4, every_steps: 2500}
step_budget: 512
loader_workers: 6
