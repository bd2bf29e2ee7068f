# NaVid evaluates RxR's English instructions as it does R2R, but lets an agent use all 500 steps.
base: r2r-navid
forced_stop: {after_steps: null}
