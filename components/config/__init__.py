"""YAML and overrides to typed, frozen sections. Importing it does not import torch."""
