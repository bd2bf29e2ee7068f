"""What a policy predicts: the next action, a chunk of them, waypoints or velocities."""
