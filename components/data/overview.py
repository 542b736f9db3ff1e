"""What a person wants to see of prepared data: its counts, and which of a sample's text is trained."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING

from meshtune.components.data.reading.rows import printable
from meshtune.components.data.sample import IGNORE_INDEX, Sample

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from meshtune.components.data.corpus import Corpus

_LONGEST_PASSAGE = 600


def counts(corpus: Corpus) -> Iterator[tuple[str, dict[str, int]]]:
    """Each dataset's role and name, and its numbers. The first dataset has every heading."""
    headings = "rows", "cut", "dropped", "broken", "pairs" if corpus.kind.pairs else "samples", "tokens", "labels"
    reported = set()
    for role, data in (("train", corpus.train), ("validation", corpus.validation or ())):
        for part in data:
            store, summary = part.store, part.store.summary
            rows = summary.rows, summary.cut_rows, summary.dropped_rows, summary.skipped_rows
            count = part.num_units if corpus.kind.pairs else len(part.samples)
            samples = count, store.lengths[part.samples].sum(), store.label_counts[part.samples].sum()
            numbers = list(zip(headings, map(int, (*rows, *samples)), strict=True))
            if corpus.kind.rating == "label":
                good = int(store.ratings[part.samples].sum())
                numbers += [("desirable", good), ("undesirable", count - good)]
            if corpus.has_images:
                numbers.append(("images", sum(len(store.images(index)) for index in part.samples.tolist())))
            # Held-out rows have been counted with the training data that they came from.
            yield f"{role}: {part.label}", dict(numbers[len(rows) :] if store in reported else numbers)
            reported.add(store)


def passages(sample: Sample, tokenizer: PreTrainedTokenizerBase | None) -> Iterator[tuple[str, bool]]:
    """The sample's text in stretches, each with whether it is labelled. A long one loses its middle.

    An image stands for all of its tokens.
    """
    start = 0
    for number, image in enumerate(sample.images, 1):
        yield from _passages(sample, slice(start, image.start), tokenizer)
        yield f"[image {number}]", False
        start = image.stop
    yield from _passages(sample, slice(start, None), tokenizer)


def images(sample: Sample) -> Iterator[str]:
    """A line for each."""
    for number, image in enumerate(sample.images, 1):
        name = "held by the row or fetched" if image.path.endswith(image.digest) else printable(image.path)
        yield f"Image {number}: {image.size[0]}x{image.size[1]} pixels, {image.stop - image.start:,} tokens, {name}"


def _passages(sample: Sample, part: slice, tokenizer: PreTrainedTokenizerBase | None) -> Iterator[tuple[str, bool]]:
    tokens = zip(sample.input_ids[part].tolist(), sample.labels[part].tolist(), strict=True)
    for labelled, run in groupby(tokens, key=lambda token: token[1] != IGNORE_INDEX):
        ids = [token_id for token_id, _ in run]
        passage = str(ids) if tokenizer is None else str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))
        yield shortened(passage), labelled


def shortened(text: str) -> str:
    if (excess := len(text) - _LONGEST_PASSAGE) > 100:
        half = _LONGEST_PASSAGE // 2
        text = f"{text[:half]} [{excess:,} more characters] {text[-half:]}"
    return "\n".join(map(printable, text.split("\n")))
