"""Rows that a function or class of the user's makes: `dataset._target_`."""

import inspect
import json
import random
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import numpy as np

from meshtune.components.config.dataset import DatasetConfig
from meshtune.components.config.importing import import_target
from meshtune.components.data.progress import progress
from meshtune.components.data.reading.python_rows import as_json
from meshtune.components.data.reading.rows import DataFile, excerpt
from meshtune.components.data.reading.sources import Source
from meshtune.components.errors import UserError, first_line

# Keys of ours that a target gets too, if it has a parameter of that name.
_ON_REQUEST = ("messages", "chat_template_kwargs", "ignore_columns", "image", "image_folder", "fetch_images")


class _Spool:
    """Rows in a temporary file. Nothing tells when code makes other rows, so the cache goes by this file's bytes."""

    def __init__(self, rows: Iterable[Any], key: str) -> None:
        self._file = NamedTemporaryFile("w", suffix=".jsonl")  # noqa: SIM115  It lasts as long as this object.
        self.path = Path(self._file.name)
        for number, row in enumerate(rows, 1):
            print(as_json(row, f"{key}: row {number}"), file=self._file)
        self._file.flush()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        with self.path.open() as file:
            yield from map(json.loads, file)


def call_target(config: DatasetConfig, section: str, tokenizer: Any, seed: int) -> Source:
    assert config.target is not None
    key = f"{section}._target_"
    target = import_target(config.target, key)
    label = getattr(target, "__name__", config.target)
    arguments = config.target_arguments
    try:
        parameters = inspect.signature(target).parameters
        if "tokenizer" in parameters:
            arguments.setdefault("tokenizer", tokenizer)
        for name in parameters.keys() & _ON_REQUEST:
            if getattr(config, name):
                arguments.setdefault(name, getattr(config, name))
        with _seeded(seed):
            rows = islice(_rows_of(target(**arguments), key), config.limit)
            with progress(rows, label, lambda: config.limit) as counted:
                spool = _Spool(counted, key)
    except UserError:
        raise
    except Exception as error:  # The target is the user's, and so is whatever it raises.
        raise UserError(f"{key}: {config.target} fails with {_describe(error)}") from error
    return Source(label, [DataFile(label, spool.path)], spool)


def _rows_of(dataset: Any, key: str) -> Iterable[Any]:
    if not isinstance(dataset, Mapping | str):
        if isinstance(dataset, Iterable):
            return dataset
        if hasattr(dataset, "__len__"):  # torch's map-style datasets need not raise IndexError at their end.
            return (dataset[index] for index in range(len(dataset)))
    raise UserError(f"{key}: should return the rows of one split, but returned {excerpt(dataset)}.")


def _describe(error: BaseException) -> str:
    """The error, and where it is unless that is here."""
    frames = inspect.getinnerframes(error.__traceback__, 0) if error.__traceback__ else []
    places = [f" ({frame.filename}:{frame.lineno})" for frame in frames[-1:] if frame.filename != __file__]
    return f"{type(error).__name__}: {first_line(error)}{''.join(places)}"


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Every rank, and every resumed run, calls the target anew and has to get the same rows."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            undo.enter_context(torch.random.fork_rng(devices=[]))
            torch.default_generator.manual_seed(seed)
        yield
