"""The shared vocabulary: actions, poses, streams, sensors, protocols and recipes."""
