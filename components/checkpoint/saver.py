"""Saving checkpoints in the background. Training waits only for the copy to host memory."""

import logging
import shutil
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer

from meshtune.components.checkpoint import state, storage
from meshtune.components.checkpoint.assets import Assets
from meshtune.components.checkpoint.manifest import Manifest
from meshtune.components.checkpoint.staging import own_share
from meshtune.components.checksums import size_and_checksum
from meshtune.components.config.schema import CheckpointConfig
from meshtune.components.errors import RunError, root_cause
from meshtune.components.parallel.sharder import Sharder
from meshtune.components.run import atomic
from meshtune.components.run.folder import RunFolder

logger = logging.getLogger(__name__)


class Saver:
    def __init__(
        self, config: CheckpointConfig, run: RunFolder, sharder: Sharder, optimizer: Optimizer, assets: Assets
    ) -> None:
        self._config, self._run, self._sharder, self._optimizer, self._assets = config, run, sharder, optimizer, assets
        self._rank = sharder.mesh.rank
        self._group = sharder.mesh.background_group if config.enabled and sharder.mesh.world_size > 1 else None
        self._share = own_share(sharder) if config.enabled else set()
        self._thread: threading.Thread | None = None
        self._failure: RunError | None = None

    def save(self, manifest: Manifest, records: dict[str, bytes], best_step: int | None) -> None:
        """Every rank calls this at the same step. Rank 0's `records` become files of the checkpoint."""
        self.wait()
        self._best = None if best_step is None else self._run.checkpoint(best_step)
        tensors, values = state.snapshot(self._sharder, self._optimizer, self._share)
        arguments = replace(manifest, optimizer_values=values), tensors, records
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

    def _write_or_record_failure(
        self, manifest: Manifest, tensors: dict[str, storage.Pieces], records: dict[str, bytes]
    ) -> None:
        folder = self._run.checkpoint(manifest.step)
        staging = atomic.staging_path(folder)

        def own_files() -> dict[str, list[int]]:
            return {path.name: size_and_checksum(path) for path in staging.glob(f"__{self._rank}_*")}

        try:
            storage.save(staging, tensors, self._group)
            tensors.clear()
            files = self._on_every_rank(own_files)
            self._on_every_rank(lambda: self._publish(folder, replace(manifest, files=files), records))
        except Exception as error:  # Whatever it is, the main thread has to hear of it.
            if not self._run.is_ours:
                self._failure = self._run.replaced_error()
                return
            if self._rank == 0:
                shutil.rmtree(staging, ignore_errors=True)
            cause = root_cause(error).rstrip(".")
            self._failure = RunError(f"Could not save {folder}: {cause}. No earlier checkpoint was removed.")

    def _publish(self, folder: Path, manifest: Manifest, records: dict[str, bytes]) -> None:
        if self._rank != 0:
            return
        self._run.check_is_ours()
        staging = atomic.staging_path(folder)
        if not all((staging / name).exists() for name in manifest.files):
            raise OSError("the ranks do not see the same output_dir, which has to be on a shared file system")
        for name, contents in records.items():
            (staging / name).write_bytes(contents)
        self._assets.save(staging / "model", self._assets.config)
        others = {str(path.relative_to(staging)) for path in staging.rglob("*") if path.is_file()} - set(manifest.files)
        manifest.files.update({name: size_and_checksum(staging / name) for name in others})
        manifest.write(staging)
        atomic.publish(folder, self._run.check_is_ours)
        logger.info("Saved %s.", folder)
        self._prune()

    def _on_every_rank(self, work: Callable[[], dict[str, Any] | None]) -> dict[str, Any]:
        """All ranks' results in one, once all are done. If any fails, all do."""
        try:
            outcomes: list[Any] = [work() or {}]
        except Exception as error:
            outcomes = [root_cause(error)]
        if self._group is not None:
            outcomes *= self._group.size()
            dist.all_gather_object(outcomes, outcomes[0], self._group)
        if failures := [outcome for outcome in outcomes if isinstance(outcome, str)]:
            raise OSError(failures[0])
        return {key: value for outcome in outcomes for key, value in outcome.items()}

    def _prune(self) -> None:
        for folder in self._run.saved_checkpoints()[self._config.keep_last :] if self._config.keep_last else ():
            if folder != self._best:
                atomic.discard(folder)
