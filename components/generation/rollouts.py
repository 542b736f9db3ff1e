"""The replies that a step trains on. They are kept as the lines of `rollouts/step_N.jsonl`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from meshtune.components.data.sample import Image, Sample


@dataclass(frozen=True, eq=False)
class Rollout(Sample):
    is_truncated: bool = False
    old_log_probs: list[float] | None = None
    """Under the weights that it was sampled from. None while those are still the weights."""
    sampler_log_probs: list[float] | None = None
    """As the sampler saw them."""


class Rollouts(NamedTuple):
    step: int
    """The first that trains on them."""
    lines: list[dict[str, Any]]
    metrics: dict[str, float]

    @property
    def samples(self) -> list[Sample]:
        return [
            Rollout(
                np.array(line["input_ids"], np.int64),
                np.array(line["labels"], np.int64),
                origin=line["origin"],
                rating=line["advantage"] or 0.0,
                images=tuple(Image(**image | {"size": tuple(image["size"])}) for image in line.get("images", ())),
                is_truncated=line["truncated"],
                old_log_probs=line.get("old_log_probs"),
                sampler_log_probs=line.get("sampler_log_probs"),
            )
            for line in self.lines
        ]
