base: protocol.yaml
task: {class_path: onav.InstanceImageNav, width: 32, height: 24}
