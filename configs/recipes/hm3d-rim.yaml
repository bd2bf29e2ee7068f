# RIM on frozen features for HM3D's demonstrations, such as those collected for PIRLNav.
# It is not PIRLNav, which trains its visual encoder and then fine-tunes with reinforcement
# learning. These settings are carried over from MP3D and have not been run on HM3D.
base: mp3d-rim
protocol: hm3d-2022
inflection_weight: auto
learn_failed_stops: false
window: null
validation: {scenes: 4, every_steps: 2500}
