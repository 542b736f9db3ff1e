"""`meshtune score`: a reward model scores a file of chats or of pairs, with stock transformers."""

import json
import logging
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification

from meshtune.components.config.dataset import FORMAT_KEYS, DatasetConfig, PackedSequenceConfig
from meshtune.components.config.method import PLAIN_ROWS, RowKind
from meshtune.components.config.schema import Config
from meshtune.components.data.corpus import load_corpus
from meshtune.components.data.formats.pairs import SIDES
from meshtune.components.data.formats.ratings import VERDICT_COLUMNS
from meshtune.components.data.progress import progress
from meshtune.components.data.reading.rows import column_key
from meshtune.components.data.reading.sources import find_source
from meshtune.components.data.sample import Sample
from meshtune.components.data.validation import format_of
from meshtune.components.device.backends import has_bf16, own_backends
from meshtune.components.errors import UserError
from meshtune.components.model.settings import setting
from meshtune.components.model.source import ModelSource
from meshtune.components.model.vision import model_inputs
from meshtune.recipes.export import as_folder
from meshtune.recipes.finished_run import TrainedModel, created, final_template, reading_as

logger = logging.getLogger(__name__)

_TOKENS_PER_BATCH = 4096
_ANY_LENGTH = 2**30  # The score is that of a row's last token, so none is cut.


def score_file(run: Path, path: str, output: Path | None, base_model: str | None, trust_remote_code: bool) -> None:
    trained = TrainedModel.open(run)
    if trained.config.method.name != "reward":
        raise UserError(f"{run} is no reward model. Train one with method.name: reward.")
    with as_folder(trained, base_model, trust_remote_code) as folder:
        _score(trained, folder, path, output, trust_remote_code)


def _score(trained: TrainedModel, folder: Path, path: str, output: Path | None, trust_remote_code: bool) -> None:
    source, config = trained.source(folder, None, trust_remote_code), trained.config
    dataset, kind = _how_to_read(config, path)
    (part,) = load_corpus(
        [dataset],
        [],
        PackedSequenceConfig(),
        tokenizer=source.tokenizer,
        vocab_size=source.vocab_size,
        seed=0,
        kind=kind,
        image_support=source.image_support,
    ).train
    store, limit = part.store, setting(source.config.get_text_config(), "max_position_embeddings") or _ANY_LENGTH
    too_long = np.isin(store.rows, store.rows[store.lengths > limit])
    if too_long.any():
        first = store[int(too_long.argmax())].origin
        logger.warning("Rows of more than the model's %d tokens get no score. First: %s.", limit, first)
    samples = [store[index] for index in np.flatnonzero(~too_long).tolist()]

    with created(output) as file:
        on_gpu = torch.cuda.is_available()
        options = {"dtype": "auto" if on_gpu and has_bf16() else torch.float32, "trust_remote_code": trust_remote_code}
        classifier = AutoModelForSequenceClassification.from_pretrained(folder, **options)
        classifier = classifier.to("cuda" if on_gpu else "cpu")
        with progress(_scores(classifier, samples, source), "scores", lambda: len(samples)) as found:
            scores = [score for _, score in sorted(found)]
        names = SIDES if kind.pairs else ("score",)
        rows = store.rows[~too_long][:: len(names)].tolist()
        by_row = dict(zip(rows, np.reshape(scores, (-1, len(names))).tolist(), strict=True))
        for row in range(store.summary.rows):  # Also those without a score, so that lines and rows stay side by side.
            print(json.dumps({"row": row + 1} | dict(zip_longest(names, by_row.get(row, ())))), file=file)
    if kind.pairs and by_row:
        right = sum(chosen > rejected for chosen, rejected in by_row.values())
        logger.info("Pair accuracy: %.1f%% (%d of %d).", 100 * right / len(by_row), right, len(by_row))


def _how_to_read(config: Config, path: str) -> tuple[DatasetConfig, RowKind]:
    """As pairs or as single replies, with as many of the run's templates as the rows fit."""
    trained, pairs = config.datasets[0], RowKind(pairs=True)
    whole = {
        "chat_template": final_template(config),
        "max_length": _ANY_LENGTH,
        "skip_broken_rows": True,
        "margin": None,
    }
    own = reading_as(trained, path, whole | {"ignore_columns": (*trained.ignore_columns, *_unused_verdicts(trained))})
    detected = own.model_copy(update=dict.fromkeys(FORMAT_KEYS) | {"format": "auto"})
    prompted = detected.model_copy(update={"prompt": trained.prompt, "messages": trained.messages})
    ways = [(own, pairs), (prompted, pairs)]
    if trained.chosen and not trained.messages:
        ways.append((prompted.model_copy(update={"completion": trained.chosen}), PLAIN_ROWS))
    ways += [(prompted, PLAIN_ROWS), (detected, pairs), (detected, PLAIN_ROWS)]
    rows = find_source(own, "dataset")
    dataset, kind = next((way for way in ways if format_of(way[0], rows, way[1])), ways[-1])
    if dataset.prompt != trained.prompt:
        logger.warning("%s does not fit the run's dataset.prompt, so its prompts are scored as they are.", path)
    return dataset, kind


def _unused_verdicts(trained: DatasetConfig) -> list[str]:
    """A reply is scored whatever its row thinks of it."""
    templates = column_key(" ".join(str(getattr(trained, key)) for key in ("system", *FORMAT_KEYS)))
    return [column for column in VERDICT_COLUMNS if f"{{{column}}}" not in templates]


def _scores(classifier: Any, samples: Sequence[Sample], source: ModelSource) -> Iterator[tuple[int, float]]:
    """Each sample's index and score, the longest first."""
    pad = classifier.config.get_text_config().pad_token_id
    waiting = sorted(range(len(samples)), key=lambda index: len(samples[index]))
    has_images = any(sample.images for sample in samples)
    while waiting:
        size = 1 if pad is None or has_images else max(1, _TOKENS_PER_BATCH // len(samples[waiting[-1]]))
        waiting, batch = waiting[:-size], waiting[-size:]
        rows = [torch.tensor(samples[index].input_ids) for index in batch]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1).to(classifier.device)
        inputs = {"input_ids": ids.where(ids >= 0, pad or 0), "attention_mask": (ids >= 0).long(), "use_cache": False}
        if (first := samples[batch[0]]).images:
            inputs |= model_inputs(
                source.processor(), first.input_ids, first.images, classifier.dtype, classifier.device
            )
        with own_backends(), torch.no_grad():
            output = classifier(**inputs)
        yield from zip(batch, output.logits[:, 0].tolist(), strict=True)
