"""The memory that a vision tower's activations take."""

from typing import NamedTuple, Self

from torch import nn

from meshtune.components.config.distributed import DistributedConfig
from meshtune.components.data.batching.micro_batch import MicroBatch
from meshtune.components.data.sample import tokens_of
from meshtune.components.model.tower import encoders
from meshtune.components.planning.footprint import Load, in_flight

# A running layer has its input and output, an activation of that, and the residual stream.
_COPIES_WHILE_RUNNING = 3


class TowerActivations(NamedTuple):
    """Bytes for each token that stands for an image. A layer keeps about its input and its output."""

    kept: float
    running: float

    @classmethod
    def of(cls, model: nn.Module, rows: dict[str, float], itemsize: int) -> Self:
        """`rows` is what each linear layer gets for one such token."""
        parts = encoders(model).items() if rows else ()
        frozen = tuple(f"{name}." for name, part in parts if not any(one.requires_grad for one in part.parameters()))
        sizes = {name: count * sum(model.get_parameter(f"{name}.weight").shape) for name, count in rows.items()}
        kept = sum(size for name, size in sizes.items() if not name.startswith(frozen) and ".lora_" not in name)
        return cls(itemsize * kept, itemsize * _COPIES_WHILE_RUNNING * max(sizes.values(), default=0))

    def held(self, load: Load, layout: DistributedConfig) -> float:
        kept = self.kept * sum(load.image_tokens) * in_flight(layout, load, pp_rank=0)
        return kept + self.running * max(load.image_tokens, default=0)


def image_tokens(batch: MicroBatch) -> tuple[int, ...]:
    return tuple(tokens_of(images) for images in {one.images for one in batch.pictured})
