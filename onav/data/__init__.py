"""Packed datasets, and the way from them to aligned micro-batches. See docs/formats.md."""
