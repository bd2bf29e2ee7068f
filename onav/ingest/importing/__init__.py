"""`onav import`: datasets of frames from what others publish, and from what robots log."""
