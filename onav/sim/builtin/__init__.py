"""A small CPU simulator for flat, vertex-coloured houses."""
