"""Estimates of memory and speed, for layouts that are not run."""
