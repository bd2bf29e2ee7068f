# HM3D-OVON: ObjectNav with an open vocabulary.
base: hm3d-2023-discrete
camera: {width: 360}
success_distance: 0.25
