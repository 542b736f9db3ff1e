"""What a sampler is asked, and what it answers."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from meshtune.components.data.batching.sharing import sharing_key
from meshtune.components.data.sample import Image


class Request(NamedTuple):
    prompt: NDArray[np.int64]
    limit: int
    """The most new tokens, at least 1. A stop token counts."""
    key: tuple[int, ...] = (0,)
    """It alone decides the draws. For a rollout it is (seed, step, row, index)."""
    images: tuple[Image, ...] = ()

    @property
    def prompt_key(self) -> bytes:
        """Equal for equal prompts. Those with a common beginning sort side by side."""
        return sharing_key(self.prompt, self.images)


class Decoding(NamedTuple):
    stop_ids: tuple[int, ...]
    temperature: float = 0
    """0 is greedy."""
    top_p: float = 1


class Reply(NamedTuple):
    ids: list[int]
    """With the token that stopped it, if one did."""
    is_truncated: bool
    log_probs: list[float]
    """Of each token, as the sampler saw it, at the temperature."""
    entropy: float
    """Summed over the tokens."""

    @property
    def said(self) -> list[int]:
        return self.ids if self.is_truncated else self.ids[:-1]


class Sampler(Protocol):
    def replies(self, requests: Sequence[Request], decoding: Decoding) -> list[Reply]:
        """From the weights as they are now. In a run, every rank asks for all of them and gets all of them."""
