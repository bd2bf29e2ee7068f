"""Episode files, and the tasks that give episodes their goals and scores."""
