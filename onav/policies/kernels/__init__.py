"""Faster forms of plain torch operations. `switch` turns them all off."""
