"""The parts of a run. None imports a recipe."""
