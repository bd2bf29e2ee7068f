"""Generated houses with their episodes, and episodes for scenes that come with none."""
