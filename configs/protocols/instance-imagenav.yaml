# habitat-lab's InstanceImageNav on HM3D, with discrete steps.
base: hm3d-2022
task: {class_path: onav.InstanceImageNav}
body: {height: 1.41, radius: 0.17}
camera: {width: 360, height: 640, hfov_degrees: 42, elevation: 1.31}
depth_camera: {hfov_degrees: 58}
max_steps: 1000
