# The 2022 challenge with a tenth of the pixels each way, for work on a CPU.
base: hm3d-2022
camera:
  width: 64
  height: 48
