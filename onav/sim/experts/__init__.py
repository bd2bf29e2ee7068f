"""Scripted agents: the demonstrators, and the baselines of evaluation."""
