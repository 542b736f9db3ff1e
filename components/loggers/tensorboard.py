"""TensorBoard."""

import os
import textwrap
from collections.abc import Sequence

import yaml

from meshtune.components.config.trackers import TensorBoardConfig
from meshtune.components.errors import import_extra
from meshtune.components.loggers.trackers import Line, Outcome, TrackedRun


class TensorBoardTracker:
    name = "tensorboard"

    def __init__(self, config: TensorBoardConfig, run: TrackedRun) -> None:
        import_extra("tensorboard", extra="tensorboard", needed_for="tensorboard")
        from torch.utils.tensorboard import SummaryWriter

        self._writer_class, self._run = SummaryWriter, run
        # Not a Path, which would spoil an address such as s3://bucket.
        self._folder = os.path.expanduser(config.log_dir or run.folder / "tensorboard")  # noqa: PTH111

    def start(self) -> None:
        # purge_step hides what an earlier start logged beyond the checkpoint that this one resumes from.
        self._writer = self._writer_class(self._folder, purge_step=self._run.first_step)
        config = yaml.safe_dump(self._run.config, sort_keys=False, allow_unicode=True)
        # Indented, Markdown shows it as it is.
        self._writer.add_text("config", textwrap.indent(config, "    "), self._run.first_step)

    def send(self, lines: Sequence[Line]) -> None:
        for line in lines:
            for key, value in line.values.items():
                self._writer.add_scalar(key, value, line.step, line.time)
        self._writer.flush()

    def finish(self, outcome: Outcome) -> None:
        self._writer.close()
