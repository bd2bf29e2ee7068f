# Fine-tunes a pretrained ResNet-18 for a few steps on any dataset of frames, to try the machinery.
# It downloads 47 MB of weights. It will not navigate well.
protocol: hm3d-small
encoders:
  rgb:
    class_path: onav.encoders.Timm
    name: timm/resnet18.a1_in1k
    preprocessing: whole
    size: [48, 64]
backbone: {mode: tuned, learning_rate: 1e-4, frozen_steps: 1}
policy:
  class_path: onav.policies.GRU
  inputs: [rgb, gps, compass, goal, previous_action]
  width: 64
  layers: 1
  rgb_width: 64
  dropout: 0
augmentation: {jitter: [0.4, 0.4, 0.2, 0.05], shift: 0.06, crop: 0.9, blur: 1}
batch_size: 4
window: 64
step_budget: 256
optimizer: {learning_rate: 1e-3}
schedule: {steps: 10, warmup_steps: 2, decay: none}
