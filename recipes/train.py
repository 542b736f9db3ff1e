"""Training: `setup()`, then the one training loop."""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Literal

from meshtune.components.checkpoint.resume import commits_so_far, manifest_so_far
from meshtune.components.config.schema import Config
from meshtune.components.errors import Stopped, explaining_os_errors
from meshtune.components.launch import process
from meshtune.components.launch.allocator import memory_metrics
from meshtune.components.launch.host_process import HostProcess
from meshtune.components.launch.process import StopRequest
from meshtune.components.model.flops import throughput
from meshtune.components.model.source import ModelSource
from meshtune.components.run.folder import RunFolder
from meshtune.recipes.callbacks import Callback
from meshtune.recipes.run_record import RunRecord
from meshtune.recipes.trainer import Trainer

logger = logging.getLogger(__name__)


class FinetuneRecipe:
    def __init__(self, config: Config, callbacks: Sequence[Callback] = ()) -> None:
        """On rank 0, each callback gets each line of metrics.jsonl as a dict."""
        self._config, self._callbacks, self._host = config, callbacks, HostProcess()

    def setup(self) -> None:
        """Load the data, build and shard the model, and load its weights or a checkpoint. Changes no result on disk."""
        self._started = time.monotonic()
        config, folder = self._config, RunFolder(self._config.output_dir)
        config.distributed.resolve_dp_size(process.world_size())
        with self._host.borrowed(goes_on=True), ExitStack() as on_failure:
            if process.rank() == 0:
                on_failure.enter_context(folder.locked())
            self._trainer = _trainer_of(config, folder)
            with explaining_os_errors():
                self._record = RunRecord(folder, self._trainer, self._callbacks)
            if not self._record.is_finished:
                self._record.load_weights()
            self._lock = on_failure.pop_all()

    def run_train_validation_loop(self) -> None:
        """Train to the last step, and write the model to `final/`."""
        trainer, record, scheduler = self._trainer, self._record, self._config.step_scheduler
        is_due = partial(_is_due, trainer.batches.steps_per_epoch)
        with self._host.borrowed(), self._lock, StopRequest() as stop, closing(record):
            if record.is_finished:
                key = "evaluation.patience" if record.is_out_of_patience else "max_steps or num_epochs"
                logger.info("This run is finished at step %d. Raise %s to go on.", record.step, key)
                return
            logger.info("Training %s.", trainer)
            record.open()
            if self._config.evaluation and record.is_fresh:
                record.log_validation(0, trainer.validate(0))
                record.end_step(0, save=False)

            # A run may have been killed between its last validation and its export.
            for step in range(record.step + 1, 0 if record.is_out_of_patience else trainer.total_steps + 1):
                step_started = time.monotonic()
                result = trainer.compute_gradients(step)
                trainer.apply_gradients(step, result)

                # All ranks have to agree on when to stop.
                memory = memory_metrics(trainer.mesh.device)
                signal_number, elapsed, *peaks = trainer.mesh.max(
                    stop.signal_number, time.monotonic() - self._started, *memory.values()
                )
                seconds = time.monotonic() - step_started
                record.log(
                    step=step,
                    epoch=trainer.batches.epoch(step),
                    loss=result.loss,
                    grad_norm=result.grad_norm,
                    **result.metrics,
                    num_tokens=result.num_tokens,
                    num_label_tokens=result.num_label_tokens,
                    num_computed_tokens=result.num_computed_tokens,
                    lr=trainer.learning_rate(step),
                    step_seconds=seconds,
                    tokens_per_second=result.num_tokens / seconds,
                    **throughput(result.flops / seconds / trainer.mesh.world_size, trainer.mesh.device, trainer.dtype),
                    **dict(zip(memory, peaks, strict=True)),
                )

                is_last = step == trainer.total_steps or elapsed >= (scheduler.max_time or math.inf)
                if trainer.corpus.validation is not None and (is_last or is_due(step, scheduler.val_every_steps)):
                    record.log_validation(step, trainer.validate(step))
                is_last = is_last or record.is_out_of_patience

                record.end_step(step, is_last or bool(signal_number) or is_due(step, scheduler.ckpt_every_steps))
                if is_last:
                    break
                if signal_number:
                    record.say_how_to_go_on("Stopped by a signal")
                    raise Stopped(int(signal_number))

            record.export()
            if record.step < trainer.total_steps and not record.is_out_of_patience:
                record.say_how_to_go_on("step_scheduler.max_time is up")


def _trainer_of(config: Config, folder: RunFolder) -> Trainer:
    """A run that goes on keeps the hub commits and the vocabulary that it started from."""
    places = [] if config.overwrite else [folder]
    if config.checkpoint.restore_from:
        places.append(RunFolder(config.checkpoint.restore_from, "checkpoint.restore_from"))
    earlier = manifest_so_far(places)
    of_model, of_reference = commits_so_far(earlier, config.model)
    return Trainer(config, ModelSource.open(config.model, of_model), of_reference, earlier=earlier)


def _is_due(steps_per_epoch: int, step: int, interval: int | Literal["epoch"] | None) -> bool:
    return interval is not None and step % (steps_per_epoch if interval == "epoch" else interval) == 0
