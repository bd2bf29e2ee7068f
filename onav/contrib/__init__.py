"""Leaves of onav. They import the core, and the core does not import them."""
