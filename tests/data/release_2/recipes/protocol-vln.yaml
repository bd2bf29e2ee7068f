base: protocol.yaml
task: {class_path: onav.VLN}
success_distance: 1.0
