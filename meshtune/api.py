"""`meshtune.train`: a whole run in one call, for notebooks and programs."""

import gc
import signal
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from meshtune.components.config.loader import load_config
from meshtune.components.config.schema import Config
from meshtune.components.config.targets import blaming_model_settings
from meshtune.components.config.tree import flattened
from meshtune.components.errors import Stopped, UserError, explaining_os_errors
from meshtune.components.launch import process
from meshtune.components.launch.host_process import HostProcess
from meshtune.components.launch.out_of_memory import explaining_out_of_memory
from meshtune.components.run.folder import RunFolder
from meshtune.components.run.rows import RowFiles
from meshtune.recipes.callbacks import Callback
from meshtune.recipes.finished_run import load_trained_model
from meshtune.recipes.train import FinetuneRecipe

# Runs in two threads would share torch's generator and settings.
_ONE_RUN_AT_A_TIME = threading.RLock()


@dataclass(frozen=True)
class TrainResult:
    output_dir: Path
    metrics: list[dict[str, float]] = field(repr=False)
    """The lines of `metrics.jsonl`, from the run's first step on."""
    _config: Config = field(repr=False)

    def load_model(self, **options: Any) -> Any:
        """The stock transformers model, with its peft adapter if it has one. `options` go to `from_pretrained`."""
        with HostProcess().borrowed(), explaining_os_errors():
            return load_trained_model(RunFolder(self.output_dir), self._config, options)


def train(
    config: str | Path | Mapping[str, Any] | Config, overrides: Sequence[str] = (), callbacks: Sequence[Callback] = ()
) -> TrainResult:
    """Train as `meshtune train` does, or go on from a checkpoint. Under torchrun, every rank calls this.

    `config` is a YAML file, the name of a shipped config, or a dict of the same keys, whose datasets may be rows.
    `overrides` are words such as `"optimizer.lr=1e-5"`. On rank 0, each callback gets each new line of metrics.
    """
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise UserError("callbacks should be a list of functions, as in callbacks=[print].")
    try:
        with _ONE_RUN_AT_A_TIME, HostProcess().borrowed(), explaining_os_errors():
            return _train(_load(config, overrides), callbacks)
    except _CallbackFailed as failure:
        error: BaseException = failure.error
    except Stopped as stop:
        error = stop
    if isinstance(error, Stopped):
        # The run has saved. The program's own handler is back, and decides what the signal means to it.
        signal.raise_signal(error.signal_number)
    raise error


def _load(config: str | Path | Mapping[str, Any] | Config, overrides: Sequence[str]) -> Config:
    if not isinstance(config, Mapping):
        return load_config(config, overrides)
    with RowFiles() as files:
        return files.moved_into_run(load_config(files.named_in(config), overrides))


def _train(config: Config, callbacks: Sequence[Callback]) -> TrainResult:
    folder = RunFolder(config.output_dir)
    output_dir = folder.path.absolute()
    with blaming_model_settings(config.model), explaining_out_of_memory(config):
        recipe = FinetuneRecipe(config, [partial(_call, callback) for callback in callbacks])
        recipe.setup()
        _check_ranks_agree(config)
        recipe.run_train_validation_loop()
    # The sharded model has reference cycles, and the next thing that a program does is often to load another.
    del recipe
    gc.collect()
    torch.cuda.empty_cache()
    metrics = [folder.read_metrics() if process.rank() == 0 else []]
    if process.world_size() > 1:  # This also keeps the other ranks until rank 0 has written everything.
        dist.broadcast_object_list(metrics)
    return TrainResult(output_dir, metrics[0], config)


def _check_ranks_agree(config: Config) -> None:
    """Each has run the program's own code, which may shuffle the rows or add the rank to the seed."""
    if process.world_size() == 1:
        return
    # Nodes may have the same files in different places.
    own = {key: Path(value).name for key, value in flattened(config.model_dump(mode="json")).items()}
    by_rank = [own] * process.world_size()
    dist.all_gather_object(by_rank, own)
    keys = sorted({key for other in by_rank for key, _ in other.items() ^ own.items()})
    if keys:
        raise UserError(
            f"The ranks differ in {', '.join(keys)}. Give each the same config, and the same rows in order."
        )


class _CallbackFailed(BaseException):
    """Carries a callback's error past the code that would take it for one of the run's own, and reword it."""

    def __init__(self, error: Exception) -> None:
        super().__init__(f"A callback raised {error!r}")
        self.error = error


def _call(callback: Callback, metrics: dict[str, float]) -> None:
    try:
        callback(metrics)
    except Exception as error:
        raise _CallbackFailed(error) from None
