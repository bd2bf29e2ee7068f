# habitat-lab's PointNav benchmarks. Lengths are in metres.
task: {class_path: onav.PointNav}
body:
  height: 1.5
  radius: 0.1
  max_climb: 0.2
  navmesh_cell_height: 0.2
camera:
  width: 256
  height: 256
  hfov_degrees: 90
  elevation: 1.25
  min_depth: 0.0
  max_depth: 10.0
forward_step: 0.25
turn_degrees: 10
tilt_degrees: 15
sliding: true
max_steps: 500
success_distance: 0.2
# Scans come with a navmesh for this very body, and habitat-lab then keeps it.
navmesh: auto
