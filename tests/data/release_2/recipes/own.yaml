base: small.yaml
protocol: protocol-own.yaml
encoders:
  depth: {class_path: my_classes.Projection, features: 4}
  back_rgb: {class_path: onav.encoders.SmallFrames, width: 8, height: 8}
sensors:
  goal_pixels: {class_path: my_classes.GoalPixels}
losses:
  distance: {class_path: my_classes.Distance, weight: 0.5}
transforms: [{class_path: my_classes.Motion}, {class_path: my_classes.Dim}]
callbacks: [{class_path: my_classes.Shrink}]
policy:
  class_path: my_classes.LeakyMemory
  inputs: [rgb, depth, back_rgb, goal_pixels, range, motion, goal, {class_path: my_classes.Waves, streams: [gps], width: 4, octaves: 2}]
  leak: 0.2
  width: 8
  rgb_width: 4
  depth_width: 4
  frame_channels: [4]
  dropout: 0
