# Qwen2.5-VL-3B on R2R in VLN-CE, for 8 GPUs of 80 GB with --strategy fsdp.
# It has run for a few steps on one GPU, with random weights. docs/vlm.md has its memory and time.
protocol: r2r
encoders: {}
frames:
  rgb: {quality: 90}
policy:
  class_path: onav.policies.VLM
  model: Qwen/Qwen2.5-VL-3B-Instruct
  prompt: "You are a robot indoors. Answer each view with forward, left, right or stop. {goal}"
  frame_tokens: 64
  window: 8
  tune: language
  dtype: bf16
inflection_weight: 1
batch_size: 8
step_budget: 64
precision: bf16
loader_workers: 4
# These follow SimpleMemVLN, which also trains on whole episodes.
optimizer: {learning_rate: 5e-6, betas: [0.9, 0.95], epsilon: 1e-8, clip_norm: 1}
schedule: {epochs: 1, warmup_steps: 40, decay: cosine}
checkpoints: {every_minutes: 30}
dagger: {rounds: 1, expert: shortest-path, expert_probability: 0.5}
