# R2R as NaVid evaluates it. Its loop stops an agent once it is past 400 steps, or past 25 in a row
# that left the distance to the goal as it was.
base: r2r
camera: {width: 640, height: 480}
depth_camera: null
turn_degrees: 30
forced_stop: {after_steps: 401, after_idle_steps: 26}
fast_dtw: true
episodes: {languages: [en-IN, en-US]}
