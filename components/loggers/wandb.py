"""Weights & Biases."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from meshtune.components.config.trackers import WandbConfig
from meshtune.components.errors import UserError, first_line, import_extra
from meshtune.components.loggers.trackers import Line, Outcome, TrackedRun

logger = logging.getLogger(__name__)

_SECONDS_TO_WAIT = 15
"""The client holds up the interpreter's exit until it has stopped waiting for its server, by default for ever."""


class WandbTracker:
    name = "wandb"

    def __init__(self, config: WandbConfig, run: TrackedRun) -> None:
        self._config, self._run = config, run
        self._wandb = wandb = import_extra("wandb", extra="wandb", needed_for="wandb")
        try:
            # Silent, because its spinners would break into the progress bar, and its greeting asks the server.
            default_mode = wandb.setup(wandb.Settings(silent=True)).settings.mode
            self._mode = config.mode or default_mode
            if self._mode == default_mode == "online":
                self._mode = None  # At the login prompt, the user may choose offline.
                wandb.login(verify=False)
        except wandb.Error as error:
            raise UserError(f"wandb: {first_line(error)} Run `wandb login`, or set wandb.mode=offline.") from None

    def start(self) -> None:
        try:
            self._client = self._init(self._mode)
        except self._wandb.Error as error:
            # Compute nodes often have no way out. Once it has started, the client outlasts outages by itself.
            logger.warning("wandb cannot start online, so it logs offline (%s).", first_line(error))
            self._wandb.teardown()  # Its service still holds the run's id.
            self._client = self._init("offline")
        self._client.define_metric("*", step_metric="step")
        if self._client.offline:
            logger.info("wandb: to upload this run, use `wandb sync %s`.", self._client.settings.sync_dir)
        elif not self._client.disabled:
            logger.info("wandb: %s", self._client.url)

    def send(self, lines: Sequence[Line]) -> None:
        for line in lines:
            self._client.log({"step": line.step, **line.values})

    def finish(self, outcome: Outcome) -> None:
        self._client.finish(exit_code=int(outcome == "failed"))

    def _init(self, mode: str | None) -> Any:
        config, run = self._config, self._run
        named = config.model_dump(include={"project", "entity", "name", "group", "tags", "notes"})
        limits = [key for key in ("init_timeout", "finish_timeout") if f"WANDB_{key.upper()}" not in os.environ]
        return self._wandb.init(
            **{key: value for key, value in named.items() if value},
            mode=mode,
            dir=Path(config.dir).expanduser() if config.dir else run.folder,
            id=run.id,
            resume="allow",
            allow_val_change=True,
            config=run.config,
            settings=self._wandb.Settings(
                silent=True, finish_timeout_raises=True, **dict.fromkeys(limits, _SECONDS_TO_WAIT)
            ),
        )
