"""A progress bar on a terminal; plain lines in a log."""

import logging
import sys
from collections.abc import Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column

from meshtune.components.run.metrics import Metrics, headline

logger = logging.getLogger(__name__)

_SECONDS_TO_ESTIMATE_FROM = 3600


class ConsoleLogger:
    def __init__(self, steps_done: int, total_steps: int, task_metrics: Sequence[str] = ()) -> None:
        self._task_metrics = task_metrics
        self._total_steps, self._time_left = total_steps, TimeRemainingColumn(table_column=Column(no_wrap=True))
        self._bar = Progress(
            "step",
            MofNCompleteColumn(table_column=Column(no_wrap=True)),
            BarColumn(),
            TextColumn("{task.description} ", markup=False),
            self._time_left,
            "left",
            console=Console(stderr=True),
            speed_estimate_period=_SECONDS_TO_ESTIMATE_FROM,
            auto_refresh=False,
            disable=not sys.stderr.isatty(),
        )
        self._task = self._bar.add_task("", total=total_steps, completed=steps_done)
        self._bar.advance(self._task, 0)  # The estimate starts here, so that the first step has one.
        self._bar.start()

    def log(self, metrics: Metrics) -> None:
        step = int(metrics["step"])
        shown = {name: metrics[name] for name in self._task_metrics if name in metrics}
        shown |= headline(metrics, "val_loss" in metrics)
        own = "".join(f"  {name} {value:.3f}" for name, value in shown.items())
        if "val_loss" in metrics:
            logger.info("step %d/%d  val_loss %.4f%s", step, self._total_steps, metrics["val_loss"], own)
            return
        loss, speed = f"loss {metrics['loss']:.4f}{own}", f"{metrics['tokens_per_second']:,.0f} tokens/s"
        # A line of 80 columns has no room for both a method's metrics and the speed.
        self._bar.update(self._task, completed=step, description=loss if own else f"{loss}  {speed}", refresh=True)
        if self._bar.disable:
            details = f"grad_norm {metrics['grad_norm']:.3f}  lr {metrics['lr']:.2e}"
            left = self._time_left.render(self._bar.tasks[0])
            logger.info("step %d/%d  %s  %s  %s  %s left", step, self._total_steps, loss, details, speed, left)

    def close(self) -> None:
        self._bar.stop()
