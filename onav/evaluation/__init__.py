"""Acting with a trained policy, and scoring any agent."""
