"""One occupancy map, built from depth frames, with one search over it.

`projection` turns a frame into points, and `grid` places points in voxels. `evidence` writes what
was seen into those, `terrain` reads them as ground, and `search` finds paths over it.
`OccupancyMap` in `occupancy` holds these together.

The searching demonstrators use it through `seen_map`, and `onav.Routes` uses a flat one. The map
loss's target, `local_map`, fills a coarser grid, and takes the true ground from `levels`.
"""
