"""A progress bar on a terminal; plain lines in a log."""

import logging
import sys
from collections import deque
from datetime import timedelta
from statistics import fmean

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from meshtune.components.loggers.logger import Metrics

logger = logging.getLogger(__name__)


class ConsoleLogger:
    def __init__(self, steps_done: int, total_steps: int) -> None:
        self._total_steps = total_steps
        self._recent_seconds: deque[float] = deque(maxlen=20)
        self._bar = None
        if sys.stderr.isatty():
            columns = "step", MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}")
            self._bar = Progress(*columns, console=Console(stderr=True), auto_refresh=False)
            self._task = self._bar.add_task("", total=total_steps, completed=steps_done)
            self._bar.start()

    def log(self, metrics: Metrics) -> None:
        step = int(metrics["step"])
        if "val_loss" in metrics:
            logger.info("step %d/%d  val_loss %.4f", step, self._total_steps, metrics["val_loss"])
            return
        self._recent_seconds.append(metrics["step_seconds"])
        seconds = round(fmean(self._recent_seconds) * (self._total_steps - step))
        left = timedelta(seconds=min(seconds, timedelta.max.days * 86400))  # A huge max_steps means "until max_time".
        loss, speed = f"loss {metrics['loss']:.4f}", f"{metrics['tokens_per_second']:,.0f} tokens/s  {left} left"
        if self._bar is not None:
            self._bar.update(self._task, completed=step, description=f"{loss}  {speed}", refresh=True)
        else:
            details = f"grad_norm {metrics['grad_norm']:.3f}  lr {metrics['lr']:.2e}"
            logger.info("step %d/%d  %s  %s  %s", step, self._total_steps, loss, details, speed)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
