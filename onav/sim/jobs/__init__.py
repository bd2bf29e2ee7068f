"""Work over many episodes: cut into units, run by supervised workers, and resumable."""
