# hm3d-small with the 2023 challenge's speeds, and about the time that 500 discrete steps would take.
base: hm3d-small
velocity_control:
  time_step: 0.1
  linear_range: [0, 0.3]
  angular_range: [-0.45, 0.45]
  pitch_range: [-0.45, 0.45]
  tilt_range: [-1.57, 0.43]
max_steps: 5000
