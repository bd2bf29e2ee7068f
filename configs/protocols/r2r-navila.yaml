# R2R as NaVILA evaluates it. Its released config for RxR takes only the American instructions.
base: r2r
camera: {width: 512, height: 512}
fast_dtw: true
episodes: {languages: [en-US]}
