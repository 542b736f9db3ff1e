"""The GPU path: the check that runs on a card, and what can be shown without one. docs/gpu.md explains each."""
