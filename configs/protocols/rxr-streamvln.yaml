# RxR's English instructions under StreamVLN's config for R2R, which is the only one it released.
base: r2r-streamvln
