"""Weights & Biases."""

from pathlib import Path
from typing import Any

from meshtune.components.config.schema import WandbConfig
from meshtune.components.errors import UserError, first_line, import_extra
from meshtune.components.loggers.logger import Metrics


class WandbLogger:
    def __init__(self, config: WandbConfig, folder: Path, run_config: dict[str, Any], run_id: str) -> None:
        wandb = import_extra("wandb", extra="wandb", needed_for="wandb")
        try:
            self._run = wandb.init(
                dir=folder,
                id=run_id,
                resume="allow",
                allow_val_change=True,
                config=run_config,
                **config.model_dump(exclude_none=True),
            )
        except wandb.Error as error:
            raise UserError(f"wandb: {first_line(error)} Run `wandb login`, or set wandb.mode=offline.") from None
        self._run.define_metric("*", step_metric="step")

    def log(self, metrics: Metrics) -> None:
        self._run.log(dict(metrics))

    def close(self) -> None:
        self._run.finish()
