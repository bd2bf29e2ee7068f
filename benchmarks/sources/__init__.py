"""Demonstrations written out in each imported format, as that format's own writer lays them out."""
