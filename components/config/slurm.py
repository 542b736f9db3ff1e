"""The `slurm` section, which only `meshtune slurm` reads."""

import logging
import re
from typing import Any, Self

from pydantic import Field, PositiveInt, ValidationInfo, field_validator, model_validator

from meshtune.components.config.section import Section, seconds_of
from meshtune.components.config.tree import as_section

logger = logging.getLogger(__name__)

SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|(API|ACCESS|PRIVATE|WANDB)_?KEY)(_ID)?$", re.IGNORECASE)
_SIGNAL_SECONDS = 300


class SlurmConfig(Section):
    job_name: str | None = None
    """Default: the last part of `output_dir`."""
    nodes: PositiveInt = 1
    """Each runs one torchrun agent."""
    gpus_per_node: PositiveInt | None = None
    """Default: the job asks for none."""
    ntasks_per_node: PositiveInt | None = None
    """Ranks on each node. Default: `gpus_per_node`, or 1."""
    cpus_per_node: PositiveInt | None = None
    """Default: whole nodes with all their memory, shared with no other job."""
    time: str | None = None
    """The time limit: `04:00:00`, `2-00:00:00`, `90m`, `4h` or `2d`. A bare number is refused, or from 3600 on
    read as seconds with a warning. Default: the partition's."""
    signal_seconds: int | None = Field(default=None, ge=1, le=65535)
    """How long before the limit the run is told to save. Default: 300, or a quarter of `time` if that is less."""
    requeue: bool = True
    """Whether a job that has saved at its time limit goes back into the queue."""
    account: str | None = None
    """What the job is charged to. Default: the user's."""
    partition: str | None = None
    """Default: the cluster's."""
    sbatch_options: dict[str, bool | int | str] = Field(default_factory=dict)
    """Other long options of sbatch, such as `{qos: high, mem: 200G}`. `true` is an option without a value."""
    container_image: str | None = None
    """An image for enroot and pyxis, with meshtune installed in it."""
    extra_mounts: tuple[str, ...] = ()
    """What to mount, as `/host:/container[:ro]`. The working folder, `output_dir` and `hf_home` always are."""
    python: str | None = None
    """The interpreter on the nodes. Default: the one that submits, or `python3` in a container."""
    hf_home: str | None = None
    """The Hugging Face cache, on a file system that the nodes share."""
    env_vars: dict[str, bool | int | str] = Field(default_factory=dict)
    """Set in the job, which also inherits the environment that it is submitted from. Not for tokens."""
    master_port: int | None = Field(default=None, ge=1024, le=65535)
    """Where the nodes meet. Default: a port that follows from the job's id."""
    job_dir: str | None = None
    """For the script and the log. Default: `slurm/` in `output_dir`."""

    @property
    def ranks_per_node(self) -> int:
        return self.ntasks_per_node or self.gpus_per_node or 1

    @property
    def seconds_to_save(self) -> int:
        default = min(_SIGNAL_SECONDS, _seconds(self.time) // 4) if self.time else _SIGNAL_SECONDS
        return self.signal_seconds or default

    @model_validator(mode="before")
    @classmethod
    def _holds_no_token(cls, keys: Any) -> Any:
        if not isinstance(keys, dict):
            return keys
        for name in (*keys, *as_section(keys.get("env_vars"))):
            if SECRET_NAME.search(str(name)):
                raise ValueError(
                    f"{name} would put a secret into the script and the saved config. Remove it, and export "
                    "HF_TOKEN, WANDB_API_KEY or the like in the shell that submits: the job inherits them"
                )
        return keys

    @field_validator("time", mode="before")
    @classmethod
    def _in_slurms_spelling(cls, time: Any) -> Any:
        if time is None:
            return None
        # Another YAML reader makes 14400 of 4:00:00. A smaller number may just as well mean Slurm's minutes.
        if str(time).isdecimal() and int(time) >= 3600:
            logger.warning("slurm.time: %s is read as seconds. Write %ss, or %sm for Slurm's minutes.", *[time] * 3)
            time = f"{time}s"
        seconds = _seconds(str(time))
        if seconds < 60:
            raise ValueError(f"is '{time}', but Slurm counts in minutes. Use at least 1m")
        days = f"{seconds // 86400}-" if seconds >= 86400 else ""
        return f"{days}{seconds // 3600 % 24:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"

    @field_validator("env_vars", "sbatch_options")
    @classmethod
    def _has_plain_names(cls, values: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        is_environment = info.field_name == "env_vars"
        for name in values:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*" if is_environment else r"[a-z][a-z0-9_-]+", name):
                raise ValueError(f"{name!r} is not a name such as {'NCCL_DEBUG' if is_environment else 'mail-type'}")
        return values

    @field_validator("extra_mounts")
    @classmethod
    def _are_pairs(cls, mounts: tuple[str, ...]) -> tuple[str, ...]:
        for mount in mounts:
            if not re.fullmatch(r"/[^:,]*:/[^:,]*(:[\w+-]+)?", mount):
                raise ValueError(f"'{mount}' should be two absolute paths without commas, as in /data:/data")
        return mounts

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.time and self.seconds_to_save >= _seconds(self.time):
            raise ValueError("signal_seconds leaves no time to train. Lower it, or raise time")
        if self.gpus_per_node and self.ranks_per_node > self.gpus_per_node:
            raise ValueError(f"ntasks_per_node is above gpus_per_node. Use at most {self.gpus_per_node}")
        if self.extra_mounts and not self.container_image:
            raise ValueError("extra_mounts needs a container_image")
        return self


def _seconds(time: str) -> int:
    if (seconds := seconds_of(time)) is None:
        unit = f". A number needs its unit: Slurm's minutes are {time}m" if time.isdigit() else ""
        raise ValueError(f"cannot read '{time}' as a time limit. Use 90m, 4h, 2d, 04:00:00 or 2-00:00:00{unit}")
    return round(seconds)
