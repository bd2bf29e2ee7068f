# SimpleMemVLN evaluates RxR's English instructions as it does R2R.
base: r2r-simplememvln
