"""What onav stores: datasets, policies, runs and evaluations. See docs/formats.md."""
