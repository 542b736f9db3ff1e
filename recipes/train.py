"""Supervised fine-tuning: `setup()`, then the one training loop."""

import logging
import time
from contextlib import ExitStack, closing

from meshtune.components.checkpoint.export import export_model
from meshtune.components.checkpoint.run_folder import RunFolder
from meshtune.components.config.loader import to_yaml
from meshtune.components.config.schema import Config
from meshtune.components.launch import process
from meshtune.components.loggers.console import ConsoleLogger
from meshtune.components.loggers.jsonl import JsonlLogger
from meshtune.components.loggers.logger import MetricLogger
from meshtune.components.loggers.memory import peak_memory_gib
from meshtune.components.loggers.wandb import WandbLogger
from meshtune.components.model.source import ModelSource
from meshtune.recipes.trainer import Trainer

logger = logging.getLogger(__name__)


class FinetuneRecipe:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._folder = RunFolder(config.output_dir)
        self._loggers: list[MetricLogger] = []
        self._cleanup = ExitStack()

    def setup(self) -> None:
        """Load the data, and build, shard and load the model. An earlier run's files are left as they are."""
        process.log_to_console()
        self._started = time.monotonic()
        config = self._config
        config.distributed.resolve_dp_size(process.world_size())
        with ExitStack() as on_failure:
            if process.rank() == 0:
                self._folder.lock()
                on_failure.callback(self._folder.unlock)
                if not config.overwrite:
                    self._folder.check_unused()
            self._trainer = trainer = Trainer(config, ModelSource.open(config.model))
            self._cleanup = on_failure.pop_all()
        logger.info(
            "Training %s parameters for %d steps: %s, in %s.",
            f"{sum(parameter.numel() for parameter in trainer.sharder.trainable.values()):,}",
            trainer.total_steps,
            trainer.mesh,
            str(trainer.dtype).removeprefix("torch."),
        )

    def run_train_validation_loop(self) -> None:
        """Train to the last step, and write the model to `final/`."""
        trainer, scheduler = self._trainer, self._config.step_scheduler
        with self._cleanup:
            self._open_loggers()
            for step in range(1, trainer.total_steps + 1):
                step_started = time.monotonic()
                result = trainer.compute_gradients(step)
                trainer.apply_gradients(step, result)

                elapsed, peak_memory = trainer.mesh.max(
                    time.monotonic() - self._started, peak_memory_gib(trainer.mesh.device)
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

                out_of_time = scheduler.max_time is not None and elapsed >= scheduler.max_time
                is_last = step == trainer.total_steps or out_of_time
                if trainer.corpus.validation is not None and (is_last or _is_due(step, scheduler.val_every_steps)):
                    self._log(step=step, val_loss=trainer.validation_loss())
                if out_of_time:
                    logger.info("step_scheduler.max_time is up after step %d.", step)
                    break

            corpus = trainer.corpus
            export_model(
                self._folder.final, trainer.sharder, trainer.source, corpus.chat_template, corpus.stop_token_ids
            )
        logger.info("The model is in %s.", self._folder.final)

    def _open_loggers(self) -> None:
        if process.rank() != 0:
            return
        config = self._config
        # The tracker goes first: if it refuses, nothing has been overwritten yet.
        if config.wandb:
            self._add_logger(WandbLogger(config.wandb, self._folder.path, config.model_dump(mode="json")))
        self._folder.start(to_yaml(config))
        self._add_logger(JsonlLogger(self._folder.metrics))
        self._add_logger(ConsoleLogger(0, self._trainer.total_steps))

    def _add_logger(self, metric_logger: MetricLogger) -> None:
        self._loggers.append(self._cleanup.enter_context(closing(metric_logger)))

    def _log(self, **metrics: float) -> None:
        for metric_logger in self._loggers:
            metric_logger.log(metrics)


def _is_due(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0
