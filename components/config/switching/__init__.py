"""TRL's, axolotl's and LLaMA-Factory's YAML, translated to ours. Start with `rules.py`. Nothing here imports them."""
