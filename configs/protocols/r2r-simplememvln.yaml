# R2R as SimpleMemVLN evaluates it: StreamVLN's config, in a loop that makes the last action a STOP.
base: r2r-streamvln
forced_stop: {after_steps: 499}
