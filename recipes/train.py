"""Supervised fine-tuning: `setup()`, then the one training loop."""

import logging
import math
import time
import uuid
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from meshtune.components.checkpoint import export, state
from meshtune.components.checkpoint.manifest import Manifest
from meshtune.components.checkpoint.model_card import write_model_card
from meshtune.components.checkpoint.resume import find_start
from meshtune.components.checkpoint.run_folder import RunFolder
from meshtune.components.checkpoint.saver import Saver, best_checkpoint
from meshtune.components.checkpoint.storage import Reader
from meshtune.components.config.loader import to_yaml
from meshtune.components.config.schema import Config
from meshtune.components.errors import Stopped, UserError
from meshtune.components.launch import process
from meshtune.components.launch.signals import StopRequest
from meshtune.components.loggers.console import ConsoleLogger
from meshtune.components.loggers.jsonl import JsonlLogger
from meshtune.components.loggers.logger import MetricLogger
from meshtune.components.loggers.memory import peak_memory_gib
from meshtune.components.loggers.wandb import WandbLogger
from meshtune.components.model.lora import is_adapter_weight
from meshtune.components.model.source import ModelSource
from meshtune.components.model.weights import fingerprint
from meshtune.recipes.trainer import Trainer

logger = logging.getLogger(__name__)


class FinetuneRecipe:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._folder = RunFolder(config.output_dir)
        self._loggers: list[MetricLogger] = []

    def setup(self) -> None:
        """Load the data, build and shard the model, and load its weights or a checkpoint. Changes no file."""
        process.log_to_console()
        self._started = time.monotonic()
        config, folder = self._config, self._folder
        config.distributed.resolve_dp_size(process.world_size())
        with ExitStack() as on_failure:
            if process.rank() == 0:
                folder.lock()
                on_failure.callback(folder.unlock)
            self._trainer = trainer = Trainer(config, ModelSource.open(config.model))
            self._check_output_settings()

            self._run = self._describe_run()
            self._start = start = find_start(folder, self._run, config.overwrite, trainer.mesh)
            if start is not None:
                is_own = start.folder.resolve().parent == folder.checkpoints.resolve()
                run_id = start.manifest.run_id if is_own else self._run.run_id
                self._run = replace(self._run, step=start.manifest.step, run_id=run_id)
            self._is_finished = self._run.step >= trainer.total_steps and folder.final_step() == self._run.step
            if not self._is_finished:
                self._load_weights()
            trainer.mesh.share(None)  # Every rank has read what it needs before rank 0 changes the folder.
            self._cleanup = on_failure.pop_all()

    def run_train_validation_loop(self) -> None:
        """Train to the last step, and write the model to `final/`."""
        config, folder, trainer = self._config, self._folder, self._trainer
        scheduler = config.step_scheduler
        with self._cleanup, StopRequest() as stop:
            if self._is_finished:
                logger.info("This run is finished at step %d. Raise max_steps or num_epochs to go on.", self._run.step)
                return
            self._open_outputs()
            assets = export.Assets.of_run(trainer.source, trainer.corpus.chat_template, trainer.corpus.stop_token_ids)
            saver = Saver(config.checkpoint, folder, trainer.sharder, trainer.optimizer, assets)
            self._cleanup.callback(saver.wait)
            best_val_loss = (best_checkpoint(folder) or [math.inf])[0]

            for step in range(self._run.step + 1, trainer.total_steps + 1):
                step_started = time.monotonic()
                result = trainer.compute_gradients(step)
                trainer.apply_gradients(step, result)
                saver.check()

                signal_number, elapsed, peak_memory = trainer.mesh.max(
                    stop.signal_number, time.monotonic() - self._started, peak_memory_gib(trainer.mesh.device)
                )
                seconds = time.monotonic() - step_started
                self._log(
                    step=step,
                    epoch=trainer.batches.epoch(step),
                    **result._asdict(),
                    lr=trainer.learning_rate(step),
                    step_seconds=seconds,
                    tokens_per_second=result.num_tokens / seconds,
                    peak_memory_gib=peak_memory,
                )

                is_last = step == trainer.total_steps or elapsed >= (scheduler.max_time or math.inf)
                val_loss = None
                if trainer.corpus.validation is not None and (is_last or _is_due(step, scheduler.val_every_steps)):
                    val_loss = trainer.validation_loss()
                    self._log(step=step, val_loss=val_loss)

                self._run = replace(self._run, step=step, val_loss=val_loss)
                (is_best,) = trainer.mesh.max(
                    config.checkpoint.keep_best and val_loss is not None and val_loss < best_val_loss
                )
                best_val_loss = min(best_val_loss, val_loss or math.inf)
                if config.checkpoint.enabled and (
                    is_last or signal_number or is_best or _is_due(step, scheduler.ckpt_every_steps)
                ):
                    saver.save(self._run)
                if signal_number and not is_last:
                    saver.wait()
                    self._say_how_to_go_on("Stopped by a signal")
                    raise Stopped(int(signal_number))
                if is_last:
                    break

            saver.wait()
            self._export(assets)
            logger.info("The model is in %s.", folder.final)
            if self._run.step < trainer.total_steps:
                self._say_how_to_go_on("step_scheduler.max_time is up")

    def _check_output_settings(self) -> None:
        config, weights = self._config, self._trainer.source.base_model
        if config.checkpoint.keep_best and self._trainer.corpus.validation is None:
            raise UserError("checkpoint.keep_best needs a validation_dataset, or dataset.validation_share.")
        if weights and Path(weights).is_relative_to(self._folder.final.resolve()):
            raise UserError(
                f"output_dir: this run would replace the model that it starts from, {weights}. Choose another."
            )

    def _describe_run(self) -> Manifest:
        trainer, restore_from = self._trainer, self._config.checkpoint.restore_from
        return Manifest(
            step=0,
            total_steps=trainer.total_steps,
            run_id=uuid.uuid4().hex[:16],
            config=self._config.model_dump(mode="json"),
            model_fingerprint=fingerprint(trainer.source),
            data_fingerprint=trainer.corpus.fingerprint,
            base_model=trainer.source.base_model,
            restored_from=restore_from and str(Path(restore_from).expanduser().resolve()),
        )

    def _load_weights(self) -> None:
        trainer, start = self._trainer, self._start
        if start is None or len(state.stored_names(trainer.sharder)) < len(trainer.sharder.tensors):
            trainer.load_initial_weights()
        if start is not None:
            state.restore(trainer.sharder, trainer.optimizer, Reader(start.folder), start.manifest.optimizer_values)
            logger.info("Resuming from %s.", start.folder)
        logger.info(
            "Training %s parameters for %d steps: %s, in %s.",
            f"{sum(trainer.sharder.shapes[name].numel() for name in trainer.sharder.trainable):,}",
            trainer.total_steps,
            trainer.mesh,
            str(trainer.dtype).removeprefix("torch."),
        )

    def _open_outputs(self) -> None:
        if process.rank() != 0:
            return
        config, run = self._config, self._run
        # The tracker goes first: if it refuses, nothing has been overwritten yet.
        if config.wandb:
            self._add_logger(WandbLogger(config.wandb, self._folder.path, run.config, run.run_id))
        self._folder.start(to_yaml(config), self._start.folder if self._start else None, run.step, config.overwrite)
        self._add_logger(JsonlLogger(self._folder.metrics))
        self._add_logger(ConsoleLogger(run.step, run.total_steps))

    def _add_logger(self, metric_logger: MetricLogger) -> None:
        self._loggers.append(self._cleanup.enter_context(closing(metric_logger)))

    def _log(self, **metrics: float) -> None:
        for metric_logger in self._loggers:
            metric_logger.log(metrics)

    def _say_how_to_go_on(self, reason: str) -> None:
        enabled = self._config.checkpoint.enabled
        how = "Run the same command to go on" if enabled else "With checkpoint.enabled=false, it cannot be resumed"
        without = ", without --overwrite" if enabled and self._config.overwrite else ""
        logger.info("%s after step %d of %d. %s%s.", reason, self._run.step, self._run.total_steps, how, without)

    def _export(self, assets: export.Assets) -> None:
        sharder, dtype, peft = self._trainer.sharder, self._trainer.source.dtype, self._config.peft
        names = [name for name in sharder.tensors if not peft or name in sharder.trainable or is_adapter_weight(name)]
        layers = export.gathered_layers(sharder, names, dtype)
        if process.rank() != 0:
            for _ in layers:
                pass
            return
        with export.new_folder(self._folder.final) as staging:
            if peft:
                export.write_adapter(staging, sharder.model.model, layers, assets, peft, self._run.base_model)
            else:
                export.write_model(staging, sharder.model.model, layers, assets, dtype)
            write_model_card(staging, self._run, self._folder.metrics, is_adapter=peft is not None)


def _is_due(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0
