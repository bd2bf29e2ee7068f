# A starting point for InstanceImageNav on HM3D. It has not been tuned there.
# The goal's image goes through the camera's backbone, and then attends over its patches.
protocol: instance-imagenav
encoders:
  rgb: {class_path: onav.encoders.Transformers, name: facebook/dinov2-small, output: tokens, grid: 4}
  depth: {class_path: onav.encoders.SmallFrames, width: 36, height: 64}
packing: {failed: leave-out}
policy: {class_path: onav.policies.GRU, width: 512, layers: 2}
window: 200
schedule: {epochs: 10, warmup_steps: 500}
precision: auto
