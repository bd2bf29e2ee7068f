"""Acting: the interface, the scripted agents, the rollout loop, and recording."""
