# InstanceImageNav in generated houses, with the body and camera that all their tasks share.
base: hm3d-small
task: {class_path: onav.InstanceImageNav, width: 64, height: 48}
