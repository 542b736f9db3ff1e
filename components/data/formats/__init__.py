"""Rows to examples: what the columns of a row mean."""
