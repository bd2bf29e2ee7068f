base: protocol.yaml
task: {class_path: onav.ImageNav}
success_distance: 1.0
