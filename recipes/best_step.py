"""Following a run's best validation: its patience, its checkpoint, and `best/`."""

import logging
from collections.abc import Iterable

from meshtune.components.checkpoint.manifest import Manifest
from meshtune.components.config.generation import short_names
from meshtune.components.config.schema import Config
from meshtune.components.errors import UserError, suggest
from meshtune.components.run.best import best_of
from meshtune.components.run.folder import RunFolder, model_facts
from meshtune.components.run.metrics import Metrics
from meshtune.recipes.export import write_model

logger = logging.getLogger(__name__)


class BestStep:
    def __init__(self, config: Config, folder: RunFolder, lines: Iterable[Metrics], saved_steps: Iterable[int]) -> None:
        """Takes the metrics so far, and the steps that have a checkpoint."""
        self._config, self._folder, self._metric = config, folder, config.best_metric
        self._lines, self._saved = [line for line in lines if self._metric in line], set(saved_steps)
        if config.checkpoint.keep_best and folder.best.exists() and not model_facts(folder.best):
            raise UserError(f"checkpoint.keep_best writes {folder.best}, which exists already. Move that away.")
        if config.evaluation and config.evaluation.patience and not config.step_scheduler.val_every_steps:
            logger.warning("evaluation.patience counts validations, so set step_scheduler.val_every_steps too.")

    def note(self, line: Metrics) -> None:
        # A function may judge no row of a validation. Any other metric is missing for good.
        own = short_names(self._config.evaluation.metrics) if self._config.evaluation else []
        may_come_back = self._lines and ("/" in self._metric or self._metric.removeprefix("val_") in own)
        if self._metric not in line and not may_come_back:
            hint = suggest(self._metric, line.keys() - {"step"})
            raise UserError(f"evaluation.best_metric: the validation gives no {self._metric}. {hint}")
        self._lines.append(line)

    def note_checkpoint(self, step: int) -> None:
        self._saved.add(step)

    def to_keep(self, or_step: int | None = None) -> int | None:
        """The best of the steps that have a checkpoint. `keep_best` may have been off for some of the run."""
        if not self._config.checkpoint.keep_best:
            return None
        steps = self._saved | {or_step}
        best = best_of((line for line in self._lines if line["step"] in steps), self._metric)
        return best.step if best else None

    @property
    def is_out_of_patience(self) -> bool:
        best, evaluation = best_of(self._lines, self._metric), self._config.evaluation
        return bool(best and evaluation and evaluation.patience and best.validations_since >= evaluation.patience)

    @property
    def is_exported(self) -> bool:
        return self.to_keep() in (None, model_facts(self._folder.best).get("step"))

    def export(self) -> None:
        """On one rank, from the checkpoint. So a new best costs no export, and a kill cannot leave a wrong `best/`."""
        if (step := self.to_keep()) is not None and not self.is_exported:
            config, checkpoint = self._config, self._folder.checkpoint(step)
            merge = config.method.name == "reward" and config.peft is not None
            write_model(checkpoint, Manifest.read(checkpoint), self._folder.best, config.model.trust_remote_code, merge)

    def say(self) -> None:
        best, kept = best_of(self._lines, self._metric), self.to_keep()
        if best is None or (kept is None and not self._config.evaluation):
            return
        if self.is_out_of_patience:
            logger.info("Stopped early: %d validations have brought no new best.", best.validations_since)
        where = "" if kept is None else f" The model of step {kept} is in {self._folder.best}."
        logger.info("The best step is %d, with %s %.4g.%s", best.step, self._metric, best.value, where)
        if best.step == 0:
            logger.warning("No step has a better %s than the model that the run started from.", self._metric)
