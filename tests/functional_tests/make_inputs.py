"""Writes the model and data that tiny.yaml names: a Qwen3, for its QK norms, with a tied head."""

import sys
from pathlib import Path

from tests.tiny_models import random_rows, save_tiny_model, write_rows

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    save_tiny_model("qwen3", folder / "model", tie_word_embeddings=True, num_hidden_layers=4)
    write_rows(folder / "rows.jsonl", random_rows(19))
