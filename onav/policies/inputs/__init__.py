"""Input modules, which turn streams into the parts of a step's token."""
