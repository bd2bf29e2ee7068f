base: hm3d-small
camera: {width: 32, height: 24}
max_steps: 12
