"""The simulators, the rollout loop, the scripted experts, and jobs over episodes."""
