"""Labelled frames for the segmenter, of far more variety than the benchmark's homes have."""
