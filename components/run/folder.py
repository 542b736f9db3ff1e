"""A run's `output_dir`: who may write to it, and what lies where."""

import itertools
import json
import logging
import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from meshtune.components.config.loader import from_yaml
from meshtune.components.config.validation import path_problem, validate
from meshtune.components.errors import RunError, UserError, root_cause
from meshtune.components.run import atomic
from meshtune.components.run.metrics import parse_metrics

logger = logging.getLogger(__name__)

TRAINING_FACTS = "training.json"
"""What meshtune writes beside a model or an adapter."""
MANIFEST, TENSOR_INDEX = "manifest.json", ".metadata"
"""Files of a checkpoint. torch.distributed.checkpoint names the second."""
_CONFIG_HEADER = "# The resolved config of a meshtune run. Running it repeats the run.\n"
REPORT_HEADER = "<!doctype html>\n<!-- A meshtune report. -->\n"
_SECONDS_FOR_A_KILLED_RUN_TO_END = 2


class RunFolder:
    def __init__(self, path: str | Path, key: str = "output_dir") -> None:
        self.path = usable_path(path, key)
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.rows = self.path / "rows"
        self.final = self.path / "final"
        self.best = self.path / "best"
        self.rollouts = self.path / "rollouts"
        self.facts = self.path / "run_facts.json"
        self.report = self.path / "report.html"
        self.receipt = self.path / ".sweep_receipt"
        # The system releases this lock when its process ends, however it ends.
        self._lock = FileLock(self.path / ".lock")
        self._locked_file: os.stat_result | None = None

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=_SECONDS_FOR_A_KILLED_RUN_TO_END)
            self._locked_file = Path(self._lock.lock_file).stat()
        except Timeout:
            raise UserError(f"output_dir: another run is writing to {self.path}. Wait, or choose another.") from None
        except OSError as error:
            raise UserError(f"output_dir: cannot write to {self.path}: {error.strerror}.") from None
        try:
            yield
        finally:
            self._lock.release()

    @property
    def is_ours(self) -> bool:
        """False once the folder that this process locked is gone: another run may be at its path by now."""
        try:
            return self._locked_file is None or os.path.samestat(self._locked_file, Path(self._lock.lock_file).stat())
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:  # That says nothing of whose it is. If it lasts, the next write will report it.
            return True

    def check_is_ours(self) -> None:
        if not self.is_ours:
            raise self.replaced_error()

    def replaced_error(self) -> RunError:
        return RunError(f"{self.path} was deleted, moved or replaced during this run, which therefore stops.")

    def check_is_writable(self) -> None:
        """Before the work. A resumed run's lock file may well be writable in a folder that is not."""
        for path in filter(os.path.lexists, (self.path, self.checkpoints, self.final, self.rollouts)):
            if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                raise UserError(
                    f"output_dir: cannot write to {path}. Change its permissions, or choose another output_dir and "
                    "name this one in checkpoint.restore_from."
                )

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step_{step}"

    def saved_steps(self) -> list[int]:
        """Newest first. A checkpoint that is still being written, or that was set aside, has another name."""
        return _steps_in(self.checkpoints, r"step_(\d+)")[::-1]

    def saved_checkpoints(self) -> list[Path]:
        return [self.checkpoint(step) for step in self.saved_steps()]

    def rollout_file(self, step: int) -> Path:
        return self.rollouts / f"step_{step}.jsonl"

    def rollout_steps(self) -> list[int]:
        return _steps_in(self.rollouts, r"step_(\d+)\.jsonl")

    def read_metrics(self) -> list[dict[str, float]]:
        return parse_metrics(self.metrics.read_bytes(), self.metrics)

    def read_config(self) -> dict[str, Any]:
        """With the defaults of keys that are newer than the run. A newer release's config stays as it is written."""
        keys = from_yaml(self.config)
        with suppress(UserError):
            keys = validate(keys).model_dump(mode="json")
        return keys

    def saved_config(self) -> dict[str, Any] | None:
        """None unless a run wrote it."""
        return self.read_config() if _starts_with(self.config, _CONFIG_HEADER) else None

    @property
    def has_started(self) -> bool:
        return self.config.is_file() and self.metrics.is_file()

    def results(self) -> list[Path]:
        """What starting afresh would destroy."""
        found = {
            self.final: self.final.exists(),
            self.checkpoints: bool(self.saved_checkpoints()),
            self.metrics: self.metrics.is_file() and self.metrics.stat().st_size > 0,
            self.config: self.config.exists() and self.saved_config() is None,
        }
        return [path for path, exists in found.items() if exists]

    def start(self, config_yaml: str, checkpoint: Path | None, step: int, overwrite: bool) -> None:
        """Put the folder in the state of `step`. The order is such that a kill at any point can be resumed from."""
        for leftover in (
            *self.path.glob(".*.partial"),
            *self.path.glob(".*.discarded"),
            *self.checkpoints.glob(".step_*"),
        ):
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        metrics = RunFolder(checkpoint).metrics.read_text(encoding="utf-8") if checkpoint else ""
        if model_facts(self.best).get("step", -1) > (-1 if overwrite else step):
            atomic.discard(self.best) if overwrite else _set_aside(self.best)
        for later in filter(step.__lt__, self.rollout_steps()):
            self.rollout_file(later).unlink()
        if overwrite:
            atomic.discard(self.final)
        elif self.final.is_dir() and model_facts(self.final).get("step", math.inf) > step:
            if self.metrics.exists():
                shutil.copy(self.metrics, self.final)
            _set_aside(self.final)
        for saved in self.saved_steps():
            folder = self.checkpoint(saved)
            if checkpoint is not None and folder.samefile(checkpoint):
                break
            if overwrite:
                atomic.discard(folder)
            elif saved > step:
                _set_aside(folder)
        # A run that is killed writes no report, and must not leave one of the steps that it replaced.
        self.facts.unlink(missing_ok=True)
        if is_report(self.report):
            self.report.unlink()
        atomic.write_text(self.metrics, metrics)
        atomic.write_text(self.config, _CONFIG_HEADER + config_yaml)


def is_checkpoint(path: Path) -> bool:
    """It may be a damaged one."""
    return any((path / name).exists() for name in (MANIFEST, TENSOR_INDEX))


def model_facts(folder: Path) -> dict[str, Any]:
    """Which weights `final/` or `best/` holds. Empty if there is none, or if no run wrote it."""
    try:
        return json.loads((folder / TRAINING_FACTS).read_text())
    except (OSError, ValueError):
        return {}


def usable_path(path: str | Path, key: str) -> Path:
    """With `~` expanded. It need not exist, but the system has to be able to say whether it does."""
    if problem := path_problem(str(path)):
        raise UserError(f"{key}: {problem}.")
    try:
        with suppress(FileNotFoundError, NotADirectoryError):
            Path(path).expanduser().stat()
    except OSError as error:
        raise UserError(f"{key}: cannot use {str(path)[:300]!r}: {root_cause(error)}.") from None
    return Path(path).expanduser()


def is_report(path: Path) -> bool:
    """Whether meshtune wrote the file, and so may replace it."""
    return _starts_with(path, REPORT_HEADER)


def _steps_in(folder: Path, pattern: str) -> list[int]:
    return sorted(int(match[1]) for path in folder.glob("step_*") if (match := re.fullmatch(pattern, path.name)))


def _starts_with(path: Path, header: str) -> bool:
    with suppress(OSError):
        return path.is_file() and path.read_bytes().startswith(header.encode())
    return False


def _set_aside(folder: Path) -> None:
    """It is damaged, or the run has been rewound past it. Either way, deleting it is for the user to do."""
    names = (folder.with_name(f"{folder.name}.unused{'' if number == 1 else number}") for number in itertools.count(1))
    aside = folder.rename(next(name for name in names if not name.exists()))
    logger.info("The run goes on from before %s, which is now %s.", folder.name, aside)
