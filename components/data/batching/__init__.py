"""Samples to global batches and micro-batches."""
