# The body and camera of the 2023 challenge, with discrete steps in place of its velocity control.
base: hm3d-2022
body:
  height: 1.41
  radius: 0.17
  max_climb: 0.1
  navmesh_cell_height: 0.05
camera:
  width: 480
  height: 640
  hfov_degrees: 42
  elevation: 1.31
