"""`onav sweep`: a grid of runs, with their encoded datasets, their evaluations and one table."""
