# The Habitat ObjectNav challenge of 2023, with its velocity control. Angles here are in radians.
# The challenge also ended an episode after 500 seconds of the wall clock, and onav does not.
base: hm3d-2023-discrete
velocity_control:
  time_step: 0.1
  linear_range: [0, 0.3]
  angular_range: [-0.45, 0.45]
  pitch_range: [-0.45, 0.45]
  tilt_range: [-1.57, 0.43]
max_steps: 1000
