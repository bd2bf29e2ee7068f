# RIM with its three auxiliary tasks. The released recipes set every weight to 0;
# these weights are onav's own, and have not been tuned on MP3D.
base: mp3d-rim
auxiliary: {view: 0.1, map: 0.5, categories: 0.5}
