"""Rows that a Python config holds. They become files in the run's folder, so that its saved config repeats the run."""

import logging
import shutil
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from filelock import FileLock

from meshtune.components.checksums import file_digest
from meshtune.components.config.dataset import DatasetConfig
from meshtune.components.config.schema import Config
from meshtune.components.data.reading.python_rows import as_json
from meshtune.components.data.reading.rows import excerpt
from meshtune.components.data.reading.tables import arrow_rows
from meshtune.components.errors import UserError
from meshtune.components.run import atomic
from meshtune.components.run.folder import RunFolder

logger = logging.getLogger(__name__)

_SECTIONS = ("dataset", "validation_dataset")
_SECTION_KEYS = DatasetConfig.by_key().keys()


class RowFiles(TemporaryDirectory[str]):
    """Holds the files from before the config is loaded until its `output_dir` is known."""

    def __enter__(self) -> Self:  # type: ignore[override]
        return self

    def named_in(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        """The config's keys, with a file's name wherever they had rows."""
        return {key: self._sections(value, key) if key in _SECTIONS else value for key, value in keys.items()}

    def moved_into_run(self, config: Config) -> Config:
        folder = RunFolder(config.output_dir).rows.absolute()
        staged = {file.name: file for file in Path(self.name).iterdir()}

        def placed(section: Any) -> Any:
            if isinstance(section, tuple):
                return tuple(map(placed, section))
            if section is None or section.path not in staged:
                return section
            _copy(staged[section.path], folder / section.path)
            return section.model_copy(update={"path": str(folder / section.path)})

        return config.model_copy(update={key: placed(getattr(config, key)) for key in _SECTIONS})

    def _sections(self, value: Any, key: str) -> Any:
        if not isinstance(value, list | tuple):
            return self._section(value, key)
        # An empty list is no validation data, and too little training data.
        if (value or key != "dataset") and all(_is_section(item) or _is_dataset(item) for item in value):
            return [self._section(item, f"{key}.{index}") for index, item in enumerate(value)]
        if value and all(isinstance(item, Mapping) and "path" in item for item in value):
            other = next(name for item in value for name in item if name not in _SECTION_KEYS)
            logger.warning(
                "%s is read as rows, and not as a mix, because a dataset has no key %s. If they are rows, "
                "write {'path': rows}.",
                *(key, excerpt(other)),
            )
        return self._section({"path": value}, key)

    def _section(self, value: Any, key: str) -> Any:
        if _is_dataset(value):
            value = {"path": value}
        rows = value.get("path") if isinstance(value, Mapping) else value
        if _is_dataset(value, "DatasetDict") or _is_dataset(rows, "DatasetDict"):
            raise UserError(f"{key}: this is a DatasetDict. Give one of its splits, as in data['train'].")
        if isinstance(value, Mapping) and not value.get("_target_") and (_is_dataset(rows) or _is_list(rows)):
            # Validation rows must not inherit the encoding of a training file.
            return {**value, "path": self._stage(rows, key), "encoding": None}
        if isinstance(rows, Iterable) and not isinstance(rows, str | Mapping) and not _is_list(rows):
            raise UserError(
                f"{key}: rows should be a list of dicts or a datasets.Dataset, but this is a {type(rows).__name__}. "
                "Use list(rows), or to_dict('records') for a DataFrame."
            )
        return value

    def _stage(self, rows: Any, key: str) -> str:
        """Line N is row N, which is how messages name it."""
        if not len(rows):
            raise UserError(f"{key} has no rows.")
        if _is_dataset(rows):
            rows = (row.cells for row in arrow_rows(key, rows))
        path = Path(self.name, "next")
        with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for number, row in enumerate(rows, start=1):
                print(as_json(row, f"{key}: row {number}", ensure_ascii=False), file=file)
        return path.replace(path.with_name(f"{key}-{file_digest(path)[:12]}.jsonl")).name


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _is_dataset(value: Any, kind: str = "Dataset") -> bool:
    # Whoever has one has imported the library, and nobody else should wait for that.
    return isinstance(value, getattr(sys.modules.get("datasets"), kind, ()))


def _is_section(value: Any) -> bool:
    """One with a `_target_` may have any keys, which are its arguments."""
    return isinstance(value, Mapping) and ("_target_" in value or ("path" in value and value.keys() <= _SECTION_KEYS))


def _copy(source: Path, path: Path) -> None:
    """Every rank does this, and none may replace the file while another reads it."""
    if path.is_file() and file_digest(path) == file_digest(source):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(".lock")):
        if not (path.is_file() and file_digest(path) == file_digest(source)):
            shutil.copyfile(source, atomic.staging_path(path))
            atomic.publish(path)
