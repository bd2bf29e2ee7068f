# habitat-lab's ObjectNav on HSSD: the 2022 challenge's body and camera, among static furniture.
base: hm3d-2022
