"""The searching demonstrators' map of a house, built from their own depth frames."""
