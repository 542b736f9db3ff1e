"""`meshtune score`: a reward model scores a file of chats or of pairs, with stock transformers."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from meshtune.components.config.dataset import FORMAT_KEYS, DatasetConfig, PackedSequenceConfig
from meshtune.components.config.method import PLAIN_ROWS, RowKind
from meshtune.components.config.schema import Config, ModelConfig
from meshtune.components.data.corpus import load_corpus
from meshtune.components.data.formats.pairs import SIDES
from meshtune.components.data.formats.ratings import VERDICT_COLUMNS
from meshtune.components.data.progress import progress
from meshtune.components.data.reading.sources import find_source
from meshtune.components.data.sample import Sample
from meshtune.components.data.validation import format_of
from meshtune.components.device.backends import has_bf16, own_backends
from meshtune.components.errors import UserError
from meshtune.components.model.settings import setting
from meshtune.components.model.source import ModelSource
from meshtune.recipes.finished_run import (
    created,
    final_template,
    finished_run,
    load_trained_model,
    reading_as,
    weights_at,
)

logger = logging.getLogger(__name__)

_TOKENS_PER_BATCH = 4096


def score_file(run: Path, path: str, output: Path | None, trust_remote_code: bool) -> None:
    folder, config = finished_run(run)
    if config.method.name != "reward":
        raise UserError(f"{folder.path} is no reward model. Train one with method.name: reward.")
    source = ModelSource.open(ModelConfig(**weights_at(str(folder.final)), trust_remote_code=trust_remote_code))
    dataset, kind = _how_to_read(config, path, source)
    (part,) = load_corpus(
        [dataset],
        [],
        PackedSequenceConfig(),
        tokenizer=source.tokenizer,
        vocab_size=source.vocab_size,
        seed=0,
        kind=kind,
    ).train
    samples = [part.store[index] for index in range(len(part.store))]

    with created(output) as file:
        on_gpu = torch.cuda.is_available()
        options = {"dtype": "auto" if on_gpu and has_bf16() else torch.float32, "trust_remote_code": trust_remote_code}
        classifier = load_trained_model(folder, config, options).to("cuda" if on_gpu else "cpu")
        with progress(_scores(classifier, samples), "scores", lambda: len(samples)) as found:
            scores = [score for _, score in sorted(found)]
        names = SIDES if kind.pairs else ("score",)
        for start in range(0, len(samples), len(names)):
            row = dict(zip(names, scores[start : start + len(names)], strict=True))
            print(json.dumps({"origin": samples[start].origin, **row}, ensure_ascii=False), file=file)
    if kind.pairs:
        right, count = sum(map(float.__gt__, scores[::2], scores[1::2])), len(scores) // 2
        logger.info("Pair accuracy: %.1f%% (%d of %d).", 100 * right / count, right, count)


def _how_to_read(config: Config, path: str, source: ModelSource) -> tuple[DatasetConfig, RowKind]:
    """As the run's pairs if the rows fit that, and otherwise in the format that they have."""
    trained, kind = config.datasets[0], RowKind.of(config.method)
    max_length = setting(source.config.get_text_config(), "max_position_embeddings") or trained.max_length
    dataset = reading_as(trained, path, {"chat_template": final_template(config), "max_length": max_length})
    detected = dataset.model_copy(update=dict.fromkeys((*FORMAT_KEYS, "margin")) | {"format": "auto"})
    rows = find_source(dataset, "dataset")
    for pairs in (dataset, detected):
        if format_of(pairs, rows, kind):
            return pairs, kind
    return detected.model_copy(update={"ignore_columns": (*dataset.ignore_columns, *VERDICT_COLUMNS)}), PLAIN_ROWS


def _scores(classifier: Any, samples: Sequence[Sample]) -> Iterator[tuple[int, float]]:
    """Each sample's index and score, the longest first."""
    pad = classifier.config.get_text_config().pad_token_id
    waiting = sorted(range(len(samples)), key=lambda index: len(samples[index]))
    while waiting:
        size = 1 if pad is None else max(1, _TOKENS_PER_BATCH // len(samples[waiting[-1]]))
        waiting, batch = waiting[:-size], waiting[-size:]
        rows = [torch.tensor(samples[index].input_ids) for index in batch]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1).to(classifier.device)
        with own_backends(), torch.no_grad():
            output = classifier(
                input_ids=ids.where(ids >= 0, pad or 0), attention_mask=(ids >= 0).long(), use_cache=False
            )
        yield from zip(batch, output.logits[:, 0].tolist(), strict=True)
