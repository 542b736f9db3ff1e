"""`meshtune data`: show what would be trained, without loading a weight."""

import io
import json
import os
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from rich.table import Table
from rich.text import Text
from transformers import PreTrainedTokenizerBase

from meshtune.components.config.method import RowKind
from meshtune.components.config.schema import Config
from meshtune.components.data import overview
from meshtune.components.data.batching.global_batch import GlobalBatches, Part
from meshtune.components.data.corpus import Corpus
from meshtune.components.data.formats.pairs import SIDES
from meshtune.components.data.formats.prompts import KeptRow
from meshtune.components.data.reading.rows import excerpt
from meshtune.components.data.sample import Sample
from meshtune.components.errors import UserError
from meshtune.components.generation.questions import Speech
from meshtune.components.model.source import ModelSource
from meshtune.recipes.choices import at_their_longest, batches_of, corpus_of, dropouts, group_size, splitter_of
from meshtune.recipes.printing import plain_console

_SAMPLES_SHOWN = 3
_STEPS_SAMPLED = 50
_HISTOGRAM_BARS, _HISTOGRAM_WIDTH = 10, 40


def show_data(config: Config, dump: Path | None) -> None:
    datasets = (*config.datasets, *config.validation_datasets)
    if dump is not None and any(_real(str(dump)) == _real(data.path) for data in datasets):
        raise UserError(f"--dump {dump} would overwrite the dataset. Choose another file.")
    model = ModelSource.open(config.model)
    corpus = corpus_of(config, model)
    if dump is not None:
        if any(part.store.summary.has_images for part in corpus.train):
            raise UserError("--dump writes `tokenized` rows, which cannot hold the data's images. Leave it out.")
        _write_dump(corpus, dump)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For terminals that are not UTF-8.
    console = plain_console(width=None if sys.stdout.isatty() else 200)
    coloured = console.color_system is not None and not console.no_color
    console.print("Labelled tokens are green." if coloured else "Labelled tokens are between ⟦ and ⟧.")
    shown = [("", part, _SAMPLES_SHOWN) for part in corpus.train]
    for role, part, count in shown + [("Validation: ", part, 1) for part in corpus.validation or ()]:
        for row in islice(_in_file_order(part, corpus.kind.pairs), count):
            for side, sample in zip(_roles(row[0], corpus.kind), row, strict=True):
                heading = f"{role}{sample.origin}{side}: {len(sample)} tokens, {sample.num_label_tokens} labelled"
                console.print(f"\n{heading}", style="bold")
                for line in overview.images(sample):
                    console.print(line, soft_wrap=True)
                console.print(_sample_text(sample, model.tokenizer, coloured), soft_wrap=True)
                if corpus.kind.prompts and (reference := Speech(model).question(sample).reference) is not None:
                    console.print(f"The right reply, for rewards and metrics: {excerpt(reference)}")

    console.print("\nTokens per training sample", style="bold")
    console.print(_histogram(np.concatenate([part.store.lengths[part.samples] for part in corpus.train])))
    console.print()
    console.print(_counts(corpus))
    batch_size = config.step_scheduler.global_batch_size
    batches = batches_of(config, corpus)
    unit = "pairs" if corpus.kind.pairs else "packs" if config.packed_sequence.packed_sequence_size else "samples"
    unit = "prompts" if corpus.kind.prompts else unit
    unit = "rows" if unit == "samples" and any(part.store.summary.is_split for part in corpus.train) else unit
    steps = f"Steps per epoch: {batches.steps_per_epoch:,}"
    if not corpus.has_epochs:
        steps = f"Streamed for {config.step_scheduler.max_steps:,} steps"
    console.print(f"\n{steps}, at {batch_size} {unit} per step.")
    console.print(_saving(config, model, corpus, batches))


def _real(path: str) -> str:
    # Unlike pathlib, these raise nothing for a path that cannot exist.
    return os.path.realpath(os.path.expanduser(path))  # noqa: PTH111


def _saving(config: Config, model: ModelSource, corpus: Corpus, batches: GlobalBatches) -> str:
    if dropouts(config, model):
        return "Shared prefixes save nothing, because dropout is on."
    device_type = "cuda" if torch.cuda.is_available() else "cpu"
    splitter = splitter_of(config, model, config.distributed.dp_size or 1, device_type, flat=True)
    known = batches.steps_per_epoch if corpus.has_epochs else config.step_scheduler.max_steps or 1
    count = min(known, _STEPS_SAMPLED)
    steps = [at_their_longest(config, corpus, batches[step + 1]) for step in range(count)]
    tokens = sum(len(sample) for samples in steps for sample in samples)
    ranks = [of_rank for samples in steps for of_rank in splitter.split(samples, group_size(config))]
    computed = sum(len(batch) for of_rank in ranks for batch in of_rank)
    and_lengths = " and no rollout stops early" * corpus.kind.prompts
    return (
        f"With shared prefixes, the first {len(steps)} step(s) compute {computed:,} of their {tokens:,} tokens: "
        f"{1 - computed / tokens:.0%} fewer, if the model takes the fast path{and_lengths}."
    )


def _in_file_order(part: Part, pairs: bool) -> Iterator[list[Sample]]:
    """Each sample, or each pair, once."""
    for indices in np.sort(part.samples).reshape(-1, 2 if pairs else 1):
        yield [part.store[index] for index in indices.tolist()]


def _roles(first: Sample, kind: RowKind) -> list[str]:
    if kind.pairs:
        return [f", chosen by a margin of {first.rating:g}" if first.rating else ", chosen", ", rejected"]
    return [(", desirable" if first.rating else ", undesirable") if kind.rating else ""]


def _as_tokenized_row(row: list[Sample], kind: RowKind) -> dict[str, Any]:
    sides = [{"input_ids": side.input_ids.tolist(), "labels": side.labels.tolist()} for side in row]
    cells: dict[str, Any] = dict(zip(SIDES, sides, strict=True)) if kind.pairs else sides[0]
    if kind.prompts:
        return KeptRow.loads(row[0].row).cells | {"input_ids": cells["input_ids"]}
    if kind.rating == "label":
        return cells | {"label": bool(row[0].rating)}
    return cells | {"margin": row[0].rating} if row[0].rating else cells


def _write_dump(corpus: Corpus, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8") as file:
            for part in corpus.train:
                for row in _in_file_order(part, corpus.kind.pairs):
                    print(json.dumps(_as_tokenized_row(row, corpus.kind)), file=file)
    except OSError as error:
        raise UserError(f"--dump {path} cannot be written: {error.strerror}.") from None


def _sample_text(sample: Sample, tokenizer: PreTrainedTokenizerBase | None, coloured: bool) -> Text:
    text = Text()
    for passage, labelled in overview.passages(sample, tokenizer):
        text.append(f"⟦{passage}⟧" if labelled and not coloured else passage, style="bold green" if labelled else "dim")
    return text


def _histogram(lengths: NDArray[np.int32]) -> Table:
    shortest, longest = int(lengths.min()), int(lengths.max())
    width = (longest - shortest) // _HISTOGRAM_BARS + 1
    counts = np.bincount((lengths - shortest) // width).tolist()
    table = Table.grid(padding=(0, 1))
    for justify in ("right", "right", "left"):
        table.add_column(justify=justify)
    for bar, count in enumerate(counts):
        low = shortest + bar * width
        span = f"{low}-{min(low + width - 1, longest)}" if width > 1 else str(low)
        table.add_row(span, f"{count:,}", "#" * -(-count * _HISTOGRAM_WIDTH // max(counts)))
    return table


def _counts(corpus: Corpus) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("", overflow="fold")
    counts = list(overview.counts(corpus))
    headings = counts[0][1].keys()
    for heading in headings:
        table.add_column(heading, justify="right", no_wrap=True)
    for name, numbers in counts:
        table.add_row(name, *(f"{numbers[key]:,}" if key in numbers else "" for key in headings))
    return table
