"""Feature stores and checkpoints of onav_rim (github.com/cshizhe/onav_rim)."""
