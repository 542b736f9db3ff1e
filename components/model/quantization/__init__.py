"""Weights in fewer bits: NF4 for frozen ones, and reading files that come quantized."""
