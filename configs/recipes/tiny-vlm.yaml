# Tunes SmolVLM-256M with LoRA for a few steps on any dataset of frames, to try the machinery.
# It downloads 513 MB of weights. It will not navigate well.
protocol: hm3d-small
encoders: {}
frames:
  rgb: {}
policy:
  class_path: onav.policies.VLM
  model: HuggingFaceTB/SmolVLM-256M-Instruct
  layout: compact
  frame_tokens: 1
  window: 16
  layers: 4
  vision_layers: 2
  tune: lora
  lora_rank: 4
  lora_alpha: 8
batch_size: 4
step_budget: 256
optimizer: {learning_rate: 2e-3, clip_norm: 1}
schedule: {steps: 5, decay: none}
