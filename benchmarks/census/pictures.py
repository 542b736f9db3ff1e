"""What a run makes of rows with images, beside what the stock processor makes of each whole chat."""

import json
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves
from transformers import AutoProcessor

from benchmarks.census.tiny_images import stock_inputs
from meshtune.recipes.trainer import Trainer


def difference_from_processor(trainer: Trainer, home: Path) -> str | None:
    """The reference of `verify` takes its tokens and pixels from the run, so it cannot see a fault in those."""
    stock, own = AutoProcessor.from_pretrained(home / "model"), trainer.source.processor()
    stock.image_processor = type(own.processor.image_processor).from_pretrained(home / "model")  # The same backend.
    rows = [json.loads(line) for line in (home / "rows.jsonl").read_text().splitlines()]
    samples = [sample for step in range(1, trainer.total_steps + 1) for sample in trainer.batches[step]]
    for number, (row, sample) in enumerate(zip(rows, samples, strict=True), start=1):
        expected = stock_inputs(stock, row)
        ids = expected.pop("input_ids")[0].tolist()
        # The line break after the last label may be left out.
        if sample.input_ids.tolist() not in (ids, ids[:-1]):
            return f"row {number} does not have the stock processor's tokens"
        found = own.inputs(sample.input_ids, sample.images) if sample.images else {}
        for key, value in expected.items() if row["images"] else ():
            if getattr(value, "shape", None) == (1, len(ids)):
                value = value[:, : len(sample)]
            if key != "attention_mask" and not _equal(found.get(key), value):
                return f"row {number} does not have the stock processor's {key}"
    return None


def _equal(found: object, expected: object) -> bool:
    ours, theirs = tree_leaves(found), tree_leaves(expected)
    return len(ours) == len(theirs) and all(
        isinstance(one, torch.Tensor) and torch.equal(one.to(other.dtype), other)
        if isinstance(other, torch.Tensor)
        else one == other
        for one, other in zip(ours, theirs, strict=True)
    )
