"""Starting, placing and watching the ranks of a run."""
