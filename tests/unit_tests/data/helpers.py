"""Loading small datasets, and reading the result back as text."""

import json
from functools import cache
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

from meshtune.components.config.dataset import DatasetConfig, PackedSequenceConfig
from meshtune.components.config.method import RowKind
from meshtune.components.data.corpus import load_corpus
from tests.tokenizers import chat_tokenizer

TRL_TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
TOKENIZER = chat_tokenizer()


@cache
def trl_template(name):
    return (TRL_TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def system(content):
    return {"role": "system", "content": content}


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def load_mix(train, validation=(), *, tokenizer=TOKENIZER, vocab_size=1000, pack=0, seed=0, pairs=False, rating=None):
    def configs(entries):
        return [DatasetConfig(**{**entry, "path": str(entry["path"])}) for entry in entries]

    packing = PackedSequenceConfig(packed_sequence_size=pack)
    return load_corpus(
        configs(train),
        configs(validation),
        packing,
        tokenizer=tokenizer,
        vocab_size=vocab_size,
        seed=seed,
        kind=RowKind(pairs, rating),
    )


def load(path, **keys):
    """`keys` are the dataset's, and those of `load_mix`."""
    options = {
        key: keys.pop(key) for key in ("tokenizer", "vocab_size", "pack", "seed", "pairs", "rating") if key in keys
    }
    return load_mix([{"path": path, **keys}], **options)


def samples_of(mix):
    return [part.store[index] for part in mix for index in sorted(part.samples.tolist())]


def tokens_of(corpus):
    return [(sample.input_ids.tolist(), sample.labels.tolist()) for sample in samples_of(corpus.train)]


def labelled(sample, tokenizer=TOKENIZER):
    """The text of each run of labelled tokens."""
    runs = groupby(sample.labels.tolist(), key=lambda label: label != -100)
    return [tokenizer.decode(list(run)) for is_labelled, run in runs if is_labelled]


def texts_of(corpus, tokenizer=TOKENIZER):
    return [tokenizer.decode(sample.input_ids) for sample in samples_of(corpus.train)]


def replies_of(corpus, tokenizer=TOKENIZER):
    return [labelled(sample, tokenizer) for sample in samples_of(corpus.train)]
