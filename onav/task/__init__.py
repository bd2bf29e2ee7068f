"""ObjectNav itself: actions, protocols, episode files, sensors and metrics."""
