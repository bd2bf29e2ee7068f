base: small.yaml
encoders:
  goal_text: {class_path: onav.encoders.Text, name: tiny-bert, weights: models/bert, max_tokens: 24, prompt: "find a {}"}
augmentation: {text_noise: 1}
