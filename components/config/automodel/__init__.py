"""NeMo Automodel's YAML, translated to ours. Start with `translate.py`. Nothing here imports Automodel."""
