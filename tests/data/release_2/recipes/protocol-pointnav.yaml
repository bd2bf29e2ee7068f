base: protocol.yaml
task: {class_path: onav.PointNav}
success_distance: 0.2
