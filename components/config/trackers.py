"""The sections of the experiment trackers."""

from typing import Any, Literal

from pydantic import model_validator

from meshtune.components.config.section import Section


class WandbConfig(Section):
    enable: bool = True
    """`false` is as if the section were absent."""
    project: str = "meshtune"
    """It is created if it does not exist."""
    entity: str | None = None
    """A user or a team. Default: that of the login."""
    name: str | None = None
    """Default: the client makes one up."""
    group: str | None = None
    """Runs with the same group are shown together."""
    tags: tuple[str, ...] = ()
    """Labels to filter runs by."""
    notes: str | None = None
    """Shown on the run's page."""
    mode: Literal["online", "offline", "disabled"] | None = None
    """Default: WANDB_MODE, or else `online`. Online without a login, the run is refused before it changes anything."""
    dir: str | None = None
    """Where the client keeps its `wandb/` folder. Default: `output_dir`. `save_dir` means the same."""

    @model_validator(mode="before")
    @classmethod
    def _save_dir_is_dir(cls, keys: Any) -> Any:
        if not isinstance(keys, dict) or "save_dir" not in keys:
            return keys
        if keys.get("dir") is not None:
            raise ValueError("dir and save_dir mean the same. Keep one")
        return {key: value for key, value in keys.items() if key != "save_dir"} | {"dir": keys["save_dir"]}


class TensorBoardConfig(Section):
    log_dir: str | None = None
    """A folder for this run alone. Default: `tensorboard/` in `output_dir`."""


class MlflowConfig(Section):
    experiment_name: str = "meshtune"
    """It is created if it does not exist."""
    run_name: str | None = None
    """Default: the last part of `output_dir`."""
    tracking_uri: str | None = None
    """A server, a database or a folder. Default: MLFLOW_TRACKING_URI, or else `sqlite:///mlflow.db`."""
    artifact_location: str | None = None
    """For the experiment, if this run creates it."""
    tags: dict[str, str] | None = None
    """Names and values to filter runs by."""
    description: str | None = None
    """Shown on the run's page."""
    resume: bool = True
    """`false` gives a resumed run a new MLflow run."""
