# The Habitat ObjectNav challenge of 2021 had the same body, camera and rules as that of 2022.
base: hm3d-2022
