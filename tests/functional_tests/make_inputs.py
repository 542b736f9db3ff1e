"""Writes the model and data that tiny.yaml names: a Qwen3, for its QK norms, with a tied head."""

import os
import sys
from pathlib import Path

from tests.tiny_models import random_rows, save_tiny_model, write_rows

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    # Every token goes to every expert, because bf16 would change some choices.
    model, experts = ("qwen3_moe", {"num_experts_per_tok": 8}) if "L2_EXPERTS" in os.environ else ("qwen3", {})
    save_tiny_model(model, folder / "model", tie_word_embeddings=True, num_hidden_layers=4, **experts)
    write_rows(folder / "rows.jsonl", random_rows(19))
