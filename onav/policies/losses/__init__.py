"""Auxiliary losses: each holds its target, its head and its value."""
