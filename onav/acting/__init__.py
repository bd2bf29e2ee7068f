"""Acting with a trained policy or with a user's agent: in a simulator, on a robot, or exported."""
