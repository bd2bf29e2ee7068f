"""The policy folder, and acting with it. Needs no simulator."""
