# A starting point for ImageNav on scans. It has not been tuned there.
base: pointnav
protocol: imagenav
encoders:
  rgb: {class_path: onav.encoders.SmallFrames, width: 64, height: 64}
policy:
  inputs: [rgb, depth, goal, previous_action]
  depth_width: 128
