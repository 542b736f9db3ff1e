"""The `generation` and `evaluation` sections."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from meshtune.components.config.section import ONE_IS_A_LIST, Section
from meshtune.components.config.vllm import VllmConfig
from meshtune.components.errors import suggest

OF_A_REPLY = ("exact_match", "final_number", "token_f1", "valid_json")
METRICS = (*OF_A_REPLY, "macro_f1", "token_accuracy")
Names = Annotated[tuple[str, ...], ONE_IS_A_LIST]


def is_reward_model(name: str) -> bool:
    return ":" not in name and name not in METRICS and ("/" in name or Path(name).is_dir())


def short_names(names: tuple[str, ...]) -> list[str]:
    """What metrics and rewards are logged under. Two that end alike keep their whole names."""
    ends = [Path(name).name if is_reward_model(name) else re.split(r"[:.]", name)[-1] for name in names]
    return [end if ends.count(end) == 1 else name for end, name in zip(ends, names, strict=True)]


def check_names(names: tuple[str, ...], built_in: tuple[str, ...]) -> tuple[str, ...]:
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"lists {name!r} twice. Remove one")
        if name.endswith(".py"):
            raise ValueError(f"names the file {name!r}, but no function in it. Write {name}:name")
        if name not in built_in and not re.search("[:.]", name) and not is_reward_model(name):
            raise ValueError(f"has no {name!r}. {suggest(name, built_in)} A function of your own is file.py:name")
    return names


class GenerationConfig(Section):
    max_new_tokens: PositiveInt = 256
    """The most tokens in a rollout, and in a reply during evaluation."""
    temperature: PositiveFloat = 1
    """The temperature that rollouts are sampled at. Evaluation has its own."""
    top_p: float = Field(default=1, gt=0, le=1)
    """Rollouts draw from the fewest tokens that together have this probability."""
    memory_gib: PositiveFloat | None = None
    """What each rank's batches of replies may take, beside the weights. Default: an eighth of its device's memory."""
    vllm: VllmConfig | None = None
    """Without this section, the ranks sample for themselves."""


class EvaluationConfig(Section):
    metrics: Names = ()
    """How to judge replies to validation rows: `exact_match`, `final_number`, `token_f1`, `valid_json`, `macro_f1`,
    or `file.py:function`. `token_accuracy` needs no replies. Each is logged as `val_<name>`."""
    limit: PositiveInt | None = None
    """Reply to this many rows, evenly spread. Default: all."""
    temperature: NonNegativeFloat = 0
    """At 0, replies are greedy. Above it, every validation draws them with the same random numbers."""
    num_generations: PositiveInt = 1
    """Sampled replies to each row, over which the metrics are averaged."""
    best_metric: str = "val_loss"
    """The metric that `patience` and `checkpoint.keep_best` go by. A loss is best when lowest, and any other metric
    when highest."""
    patience: PositiveInt | None = None
    """Stop after this many validations without a new best."""

    @property
    def of_replies(self) -> tuple[str, ...]:
        return tuple(name for name in self.metrics if name != "token_accuracy")

    @field_validator("metrics")
    @classmethod
    def _are_known(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if taken := {"loss", "reward"}.intersection(short_names(names)):
            raise ValueError(f"has a function called {taken.pop()}, a name that meshtune logs itself. Rename it")
        return check_names(names, METRICS)

    @field_validator("best_metric", mode="before")
    @classmethod
    def _is_of_validation(cls, name: Any) -> Any:
        return f"val_{name.removeprefix('val_')}" if isinstance(name, str) else name

    @model_validator(mode="after")
    def _replies_can_differ(self) -> Self:
        if self.num_generations > 1 and not self.temperature:
            raise ValueError("num_generations above 1 needs a temperature above 0, since greedy replies are all alike")
        return self
