# PointNav in generated houses. Its goal's streams come in with `goal`.
base: houses-gru
protocol: houses-pointnav
encoders: {rgb: null}
policy:
  width: 128
  inputs: [depth, goal, previous_action, trail]
  depth_width: 96
auxiliary: {segmentation: 0}
schedule: {epochs: 6}
