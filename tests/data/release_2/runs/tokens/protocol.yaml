body:
  height: 0.88
  radius: 0.18
  max_climb: 0.2
  navmesh_cell_height: 0.2
camera:
  width: 32
  height: 24
  hfov_degrees: 79.0
  elevation: 0.88
  min_depth: 0.5
  max_depth: 5.0
forward_step: 0.25
turn_degrees: 30.0
tilt_degrees: 30.0
sliding: false
max_steps: 5
success_distance: 0.1
