"""Scoring any agent in a simulator, and comparing the scores."""
