# Templated instructions in generated houses, with the body and camera that all their tasks share.
base: hm3d-small
task: {class_path: onav.VLN}
success_distance: 1.0
