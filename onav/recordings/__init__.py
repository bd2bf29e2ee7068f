"""Datasets from recordings that come as arrays, such as a robot's."""
