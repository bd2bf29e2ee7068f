# R2R as StreamVLN evaluates it. Of RxR's episodes it takes the English ones, as that paper does.
base: r2r
camera: {width: 640, height: 480, hfov_degrees: 79}
depth_camera: null
episodes: {languages: [en-IN, en-US]}
