# NaVILA evaluates RxR as it does R2R. Its config lists six actions, and its loop takes only four.
base: r2r-navila
