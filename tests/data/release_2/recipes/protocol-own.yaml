base: protocol.yaml
cameras:
  back: {yaw_degrees: 180, hfov_degrees: 100}
task: {class_path: my_classes.Beacon}
