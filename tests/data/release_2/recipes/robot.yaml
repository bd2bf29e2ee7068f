base: small.yaml
frames:
  rgb: {lossless: true}
  depth: {lossless: true}
encoders:
  rgb: {class_path: onav.encoders.Transformers, name: tiny-vit, weights: models/vit}
  depth: null
backbone: {mode: frozen}
policy: {inputs: [rgb, goal, previous_action]}
batch_size: 2
