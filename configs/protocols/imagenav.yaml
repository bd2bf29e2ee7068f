# habitat-lab's ImageNav benchmark. Many papers count 1 m as success instead.
base: pointnav
task: {class_path: onav.ImageNav}
max_steps: 1000
