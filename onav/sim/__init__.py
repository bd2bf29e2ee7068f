"""Simulators: one interface, with Habitat and the built-in renderer behind it."""
