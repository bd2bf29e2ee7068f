"""Furnished homes, with a segmenter and a planner that find their furniture."""
