# ObjectNav in generated houses, with goals read as text, so that any name can be asked for.
base: houses-gru
encoders:
  goal_text: {class_path: onav.encoders.Text, name: sentence-transformers/all-MiniLM-L6-v2}
augmentation: {text_noise: 4}
schedule: {epochs: 5}
