"""Generated houses, their furniture and their episodes."""
