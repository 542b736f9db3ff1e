"""What a run does, each written to be read top to bottom."""
