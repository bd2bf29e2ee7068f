base: small.yaml
encoders:
  rgb: {class_path: onav.encoders.Transformers, name: tiny-vit, weights: models/vit, output: tokens}
policy:
  inputs: [{class_path: onav.policies.PatchAttention, streams: [rgb], width: 8, heads: 2, layers: 1}, depth, goal, previous_action]
goal_vectors: goal-vectors.json
