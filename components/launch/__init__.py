"""Starting ranks, and ending all of them when one fails."""
