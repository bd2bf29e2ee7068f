# R2R as JanusVLN evaluates it: StreamVLN's config, in a loop that makes the 401st action a STOP.
base: r2r-streamvln
forced_stop: {after_steps: 400}
