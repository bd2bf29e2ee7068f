"""Plumbing that knows nothing about navigation."""
