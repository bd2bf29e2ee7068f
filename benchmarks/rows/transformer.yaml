# The rows compare kinds of memory, so they get GPS and compass and not the trail.
# Each has as many steps as fit in about 10 minutes on one core of a Zen 3.
base: houses-transformer
policy:
  inputs: [rgb, depth, gps, compass, goal, previous_action]
validation: {scenes: 10, every_steps: 10000}
schedule: {steps: 1680}
