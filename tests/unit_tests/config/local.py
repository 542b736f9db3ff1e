"""Stand-ins for what a config names on the hub: a tiny model with a tokenizer, and a few rows of each dataset."""

from meshtune import FinetuneRecipe, load_config
from tests.ranks import run_on_ranks
from tests.tiny_models import save_tiny_model, write_rows
from tests.tokenizers import plain_tokenizer

SQUAD = [
    {"context": f"Ann sang {n} songs.", "question": "Who sang?", "answers": {"text": ["Ann"], "answer_start": [0]}}
    for n in range(8)
]
HELLASWAG = [{"ctx": f"Order {n}: a large", "endings": ["tea.", "coffee."], "label": str(n % 2)} for n in range(8)]
PAIRS = [{"prompt": f"Order {n}.", "chosen": "Thank you.", "rejected": "No."} for n in range(8)]


def save_model(folder, family="llama", tokenizer=None):
    tokenizer = tokenizer or plain_tokenizer(adds_bos=True)
    tokenizer.save_pretrained(save_tiny_model(family, folder, vocab_size=len(tokenizer)))
    return folder


def save_splits(folder, rows):
    folder.mkdir()
    write_rows(folder / "train.jsonl", rows)
    write_rows(folder / "validation.jsonl", rows[:2])
    return folder


def train_on(ranks, path, overrides):
    if ranks > 1:
        run_on_ranks(ranks, train_on, 1, path, overrides)
        return
    recipe = FinetuneRecipe(load_config(path, overrides))
    recipe.setup()
    recipe.run_train_validation_loop()
