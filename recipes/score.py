"""`meshtune score`: a reward model scores a file of chats or of pairs."""

import json
import logging
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np

from meshtune.components.config.dataset import FORMAT_KEYS, DatasetConfig, PackedSequenceConfig
from meshtune.components.config.method import PLAIN_ROWS, RowKind
from meshtune.components.config.schema import Config
from meshtune.components.data.formats.pairs import SIDES
from meshtune.components.data.formats.ratings import VERDICT_COLUMNS
from meshtune.components.data.progress import progress
from meshtune.components.data.reading.rows import column_key
from meshtune.components.data.reading.sources import find_source
from meshtune.components.data.sample import Sample
from meshtune.components.data.validation import format_of
from meshtune.components.device.backends import own_backends
from meshtune.components.errors import UserError
from meshtune.components.model.settings import setting
from meshtune.components.model.source import ModelSource
from meshtune.recipes.export import as_folder
from meshtune.recipes.finished_run import (
    TrainedModel,
    corpus_loader,
    created,
    final_template,
    frozen_on_one_device,
    reading_as,
)
from meshtune.recipes.validation import in_batches

logger = logging.getLogger(__name__)

_SAMPLES_AT_A_TIME = 32
_ANY_LENGTH = 2**30  # The score is that of a row's last token, so none is cut.


def score_file(run: Path, path: str, output: Path | None, base_model: str | None, trust_remote_code: bool) -> None:
    trained = TrainedModel.open(run)
    if trained.config.method.name != "reward":
        raise UserError(f"{run} is no reward model. Train one with method.name: reward.")
    with as_folder(trained, base_model, trust_remote_code) as folder:
        _score(trained.config, trained.source(folder, None, trust_remote_code), path, output)


def _score(config: Config, source: ModelSource, path: str, output: Path | None) -> None:
    dataset, kind = _how_to_read(config, path)
    (part,) = corpus_loader(source, kind, seed=0)([dataset], [], PackedSequenceConfig()).train
    store, limit = part.store, setting(source.config.get_text_config(), "max_position_embeddings") or _ANY_LENGTH
    too_long = np.isin(store.rows, store.rows[store.lengths > limit])
    if too_long.any():
        first = store[int(too_long.argmax())].origin
        logger.warning("Rows of more than the model's %d tokens get no score. First: %s.", limit, first)
    samples = [store[index] for index in np.flatnonzero(~too_long).tolist()]

    with created(output) as file:
        scores = _scores(source, samples)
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


@own_backends()
def _scores(source: ModelSource, samples: Sequence[Sample]) -> list[float]:
    source = source.as_reward_model(source.dtype)
    engine = frozen_on_one_device(source.for_images() if any(sample.images for sample in samples) else source)
    batches = in_batches([sample.scored_at_the_end() for sample in samples], _SAMPLES_AT_A_TIME)
    with progress(batches, "scores", lambda: len(batches)) as pending:
        return [float(score) for batch in pending for score in engine.score(batch)]
