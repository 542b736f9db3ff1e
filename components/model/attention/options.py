"""What a model asks of its attention, beyond causality."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Options(NamedTuple):
    scale: float
    dropout: float = 0.0
    window: int | None = None
    cap: float | None = None
    sinks: Tensor | None = None
    """For each head, the score of one more key, whose value is zero."""
    drop: Callable[[Tensor, int, int], Tensor] | None = None
    """Keyed dropout. It takes probabilities, the index of their first query, and the position of their first key."""

    @property
    def is_plain_softmax(self) -> bool:
        return not self.dropout and self.cap is None and self.sinks is None
