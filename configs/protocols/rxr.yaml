# RxR in VLN-CE, as the RxR-Habitat challenge ran it: ObjectNav's body and camera, in all languages.
base: hm3d-2022
task: {class_path: onav.VLN}
success_distance: 3.0
looks: counted
fast_dtw: true
