"""A run's folder: its config, its metrics and its results."""
