base: small.yaml
protocol: protocol-vln.yaml
encoders:
  goal_text: {class_path: onav.encoders.Text, name: tiny-bert, weights: models/bert, max_tokens: 40, output: tokens}
policy: {join: sum}
