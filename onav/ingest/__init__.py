"""Making datasets: recording, packing, a robot's recordings, and onav_rim's files."""
