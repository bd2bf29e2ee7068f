# R2R in VLN-CE. Its paths were made on the navmeshes that come with MP3D.
base: pointnav
task: {class_path: onav.VLN}
camera: {width: 224, height: 224}
depth_camera: {width: 256, height: 256}
turn_degrees: 15
success_distance: 3.0
navmesh: shipped
