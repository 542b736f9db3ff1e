"""Files in a model's folder that the command line has to know, before it imports transformers."""

TRAINING_FACTS = "training.json"
"""What meshtune writes beside a model or an adapter."""
