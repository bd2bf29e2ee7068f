"""Homes as people build them, furnished from libraries of models."""
