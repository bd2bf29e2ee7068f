base: hm3d-small
max_steps: 60
