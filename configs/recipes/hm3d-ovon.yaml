# A starting point for HM3D-OVON, with its frozen SigLIP and the size of its transformer.
# It has not been tuned there.
protocol: hm3d-ovon
encoders:
  rgb: {class_path: onav.encoders.Transformers, name: google/siglip-base-patch16-224}
  goal_text: {class_path: onav.encoders.Text, name: google/siglip-base-patch16-224}
packing: {failed: leave-out}
policy:
  class_path: onav.policies.Transformer
  width: 512
  layers: 4
  heads: 8
  inputs: [rgb, goal, previous_action]
optimizer: {learning_rate: 2.5e-4, clip_norm: 0.2}
schedule: {epochs: 10, warmup_steps: 500}
precision: auto
# As in OVON, the student always acts and a frontier explorer labels.
dagger: {expert: frontier, expert_probability: 0}
