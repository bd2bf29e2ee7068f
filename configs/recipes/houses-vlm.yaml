# The first layers of SmolVLM-256M learn to search generated houses, in two hours of two cores.
# It is meant for some 12,000 demonstrations. The goal reaches it through the prompt alone.
protocol: hm3d-small
encoders:
  rgb:
    class_path: onav.encoders.VisionTower
    model: HuggingFaceTB/SmolVLM-256M-Instruct
    frame_tokens: 1
    vision_layers: 1  # At 64 pixels a side, later layers tell less about these houses.
  depth: {class_path: onav.encoders.SmallFrames, width: 32, height: 24}
packing: {failed: leave-out}
policy:
  class_path: onav.policies.VLM
  model: HuggingFaceTB/SmolVLM-256M-Instruct
  inputs: [rgb, depth, trail, previous_action]
  prompt: "Find the {goal}"
  max_prompt_tokens: 32
  layout: compact
  past_actions: false
  window: 16
  layers: 2
  action_head: mlp
  tune: language
  keep_frozen: ["*.embed_tokens.*"]
inflection_weight: 1.5
stop_weight: 0.3
batch_size: 32
optimizer:
  muon: true
  learning_rate: 3e-3
  learning_rates: {language: 6e-3}  # Its pretrained weights are large.
  weight_decay: 0.1
  clip_norm: 2
schedule: {epochs: 2, warmup_steps: 10, decay: linear}
