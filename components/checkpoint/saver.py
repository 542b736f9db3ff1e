"""Saving checkpoints in the background. Training waits only for the copy to host memory."""

import logging
import shutil
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer

from meshtune.components.checkpoint import atomic, state, storage
from meshtune.components.checkpoint.export import Assets
from meshtune.components.checkpoint.manifest import Manifest, size_and_checksum
from meshtune.components.checkpoint.run_folder import RunFolder
from meshtune.components.config.schema import CheckpointConfig
from meshtune.components.errors import RunError, UserError, root_cause
from meshtune.components.parallel.sharder import Sharder

logger = logging.getLogger(__name__)


class Saver:
    def __init__(
        self, config: CheckpointConfig, run: RunFolder, sharder: Sharder, optimizer: Optimizer, assets: Assets
    ) -> None:
        self._config, self._run, self._sharder, self._optimizer, self._assets = config, run, sharder, optimizer, assets
        self._rank = sharder.mesh.rank
        self._group = sharder.mesh.background_group if sharder.mesh.world_size > 1 else None
        self._thread: threading.Thread | None = None
        self._failure: RunError | None = None

    def save(self, manifest: Manifest) -> None:
        """Every rank calls this at the same step."""
        self.wait()
        tensors, values = state.snapshot(self._sharder, self._optimizer)
        metrics = self._run.metrics.read_bytes() if self._rank == 0 else b""
        arguments = replace(manifest, optimizer_values=values), tensors, metrics
        self._thread = threading.Thread(target=self._write_or_record_failure, args=arguments, daemon=True)
        self._thread.start()

    def check(self) -> None:
        """Raise if a save has failed."""
        if self._failure is not None:
            raise self._failure

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
        self.check()

    def _write_or_record_failure(self, manifest: Manifest, tensors: dict[str, storage.Pieces], metrics: bytes) -> None:
        folder = self._run.checkpoint(manifest.step)
        try:
            self._write(folder, manifest, tensors, metrics)
        except Exception as error:  # Whatever it is, the main thread has to hear of it.
            shutil.rmtree(atomic.staging_path(folder), ignore_errors=True)
            self._failure = RunError(
                f"Could not save {folder}: {root_cause(error)}. Earlier checkpoints are kept; once that is fixed, "
                "the same command goes on from the newest."
            )

    def _write(self, folder: Path, manifest: Manifest, tensors: dict[str, storage.Pieces], metrics: bytes) -> None:
        staging = atomic.staging_path(folder)
        storage.save(staging, tensors, self._group)
        tensors.clear()
        files = self._from_all_ranks({path.name: size_and_checksum(path) for path in staging.glob(f"__{self._rank}_*")})
        if self._rank == 0:
            if not all((staging / name).exists() for name in files):
                raise OSError("the ranks do not see the same output_dir, which has to be on a shared file system")
            (staging / "metrics.jsonl").write_bytes(metrics)
            self._assets.save(staging / "model")
            others = {str(path.relative_to(staging)) for path in staging.rglob("*") if path.is_file()} - files.keys()
            replace(manifest, files=files | {name: size_and_checksum(staging / name) for name in others}).write(staging)
            atomic.publish(folder)
            logger.info("Saved %s.", folder)
            self._prune()
        self._from_all_ranks({})  # No rank may end before the checkpoint counts.

    def _from_all_ranks(self, own: dict[str, Any]) -> dict[str, Any]:
        if self._group is None:
            return own
        everyones: list[Any] = [None] * self._group.size()
        dist.all_gather_object(everyones, own, self._group)
        return {key: value for part in everyones for key, value in part.items()}

    def _prune(self) -> None:
        best = best_checkpoint(self._run) if self._config.keep_best else None
        for folder in self._run.saved_checkpoints()[self._config.keep_last :] if self._config.keep_last else ():
            if best is None or folder != best[1]:
                atomic.discard(folder)


def best_checkpoint(run: RunFolder) -> tuple[float, Path] | None:
    """The lowest validation loss among the run's checkpoints, and the one that has it."""
    rated = []
    for folder in run.saved_checkpoints():
        with suppress(UserError):
            if (val_loss := Manifest.read(folder).val_loss) is not None:
                rated.append((val_loss, folder))
    return min(rated, default=None)
