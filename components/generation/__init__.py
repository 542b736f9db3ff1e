"""Sampling replies, and judging them. Nothing here knows how the model is laid out."""
