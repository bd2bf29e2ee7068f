# The rows compare kinds of memory, so they get GPS and compass and not the trail.
# Their numbers of steps were chosen so that each trains for about as long on one core.
base: houses-transformer
policy:
  inputs: [rgb, depth, gps, compass, goal, previous_action]
validation: {scenes: 10, every_steps: 10000}
schedule: {steps: 1680}
