"""Examples to samples, and their cache."""
