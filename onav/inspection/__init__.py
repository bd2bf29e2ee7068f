"""`onav inspect`: what a folder or a file holds. Nothing that it names is imported."""
