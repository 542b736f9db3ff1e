"""The sections of the experiment trackers."""

from typing import Literal

from meshtune.components.config.section import Section


class WandbConfig(Section):
    project: str = "meshtune"
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    tags: tuple[str, ...] = ()
    notes: str | None = None
    mode: Literal["online", "offline", "disabled"] | None = None
    """Default: the client's own, which reads WANDB_MODE."""


class TensorBoardConfig(Section):
    log_dir: str | None = None
    """Default: `tensorboard/` in `output_dir`."""


class MlflowConfig(Section):
    experiment_name: str = "meshtune"
    run_name: str | None = None
    tracking_uri: str | None = None
    tags: dict[str, str] | None = None
