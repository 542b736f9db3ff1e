"""NeMo Automodel's files. They have our sections, so they are rewritten in place, in the order of `steps.py`."""
