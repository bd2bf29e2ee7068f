base: small.yaml
encoders:
  rgb: {class_path: onav.encoders.Transformers, name: tiny-vit, weights: models/vit, output: tokens}
backbone: {mode: tuned, learning_rate: 0.01, frozen_steps: 1}
policy:
  inputs: [{class_path: onav.policies.FeatureMap, streams: [rgb], width: 8, values: 16}, goal, previous_action]
augmentation: {jitter: [0.4, 0.4, 0.2, 0.05], shift: 0.06, crop: 0.9, blur: 1}
