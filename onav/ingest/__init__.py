"""Making datasets: recording, packing, encoding, and a robot's recordings."""
