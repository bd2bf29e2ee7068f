# Templated instructions in generated houses.
base: houses-gru
protocol: houses-vln
encoders:
  goal_text:
    class_path: onav.encoders.Text
    name: sentence-transformers/all-MiniLM-L6-v2
    output: tokens
    max_tokens: 48
augmentation: {mirror: false}
schedule: {epochs: 5}
