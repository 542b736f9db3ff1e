"""What a model asks of its attention, beyond causality."""

from typing import NamedTuple

from torch import Tensor


class Options(NamedTuple):
    scale: float
    dropout: float = 0.0
    window: int | None = None
    cap: float | None = None
    sinks: Tensor | None = None
    """For each head, the score of one more key, whose value is zero."""
    row_keys: Tensor | None = None
    """Under dropout: what each row of the mask is drawn from, as [query heads, queries]."""

    @property
    def is_plain_softmax(self) -> bool:
        return self.cap is None and self.sinks is None
