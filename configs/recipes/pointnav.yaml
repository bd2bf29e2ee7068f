# A starting point for PointNav on scans, from depth alone. It has not been tuned there.
protocol: pointnav
encoders:
  depth: {class_path: onav.encoders.SmallFrames, width: 64, height: 64}
packing: {failed: leave-out}
policy:
  class_path: onav.policies.GRU
  width: 512
  layers: 2
  inputs: [depth, goal, previous_action]
  depth_width: 256
  frame_channels: [32, 64, 128]
augmentation: {mirror: true}
window: 200
schedule: {epochs: 10, warmup_steps: 500}
precision: auto
