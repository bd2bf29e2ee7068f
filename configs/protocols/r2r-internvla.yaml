# R2R as InternNav evaluates InternVLA-N1 and DualVLN in Habitat.
# Its loop allows 501 actions, and does not count looking up and down among them.
base: r2r-streamvln
looks: free
max_steps: 501
