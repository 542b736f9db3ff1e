"""How the tokens of the running micro-batch lie, for the parts deep inside a stock model that need to know."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed import ProcessGroup

from meshtune.components.data.batching.micro_batch import Segment
from meshtune.components.device.collectives import gather_for_split_work

T = TypeVar("T")


class Span(NamedTuple):
    """Tokens `start` to `stop` of a segment."""

    segment: int
    start: int
    stop: int


class ForwardContext:
    """Which tokens this rank has queries for, and how it gets everyone's keys and values. By default it has all."""

    def __init__(
        self,
        segments: Sequence[Segment],
        spans: Sequence[Span] | None = None,
        cp_group: ProcessGroup | None = None,
        gathered_order: NDArray[np.int64] | None = None,
    ) -> None:
        self.segments = segments
        self.starts = [0, *accumulate(segment.length for segment in segments)]
        self.depths: list[int] = []
        """The position of each segment's first token."""
        for _, parent in segments:
            self.depths.append(0 if parent is None else self.depths[parent] + segments[parent].length)
        self.longest = max(depth + segment.length for depth, segment in zip(self.depths, segments, strict=True))
        self.spans = spans or [Span(index, 0, segment.length) for index, segment in enumerate(segments)]
        self._cp_group, self._gathered_order = cp_group, gathered_order
        self.block_sparse = False
        """Whether attention is to use its block-sparse kernel."""
        self.predicting: Tensor | None = None
        """This rank's tokens that something is predicted from. None stands for all of them."""
        self.occurrences: NDArray[np.int64] = np.empty(0, np.int64)
        """How many samples each of this rank's tokens stands for."""
        self.cache: Callable[..., Tensor | None] | None = None
        """While sampling: it is shown each attention's inputs, and gives the output once it holds the prompts."""
        self.token_keys: Tensor | None = None
        """Under dropout: what the masks of each of this rank's tokens are drawn from."""
        self.attention_keys: Callable[[int], Tensor] | None = None
        """Under dropout: from the running attention's number of query heads to its `Options.row_keys`."""
        self.lookahead: dict[bool, NDArray[np.int64]] = {}
        """How many later tokens of its image each token sees, in layers with a sliding window and in those without."""
        self.position_shifts = np.zeros(self.starts[-1], np.int64)
        """What M-RoPE adds to the position of each token of text."""
        self._memo: dict[Hashable, Any] = {}

    def gather(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Those of all tokens, in the micro-batch's order."""
        if self._cp_group is None:
            return key, value
        both = gather_for_split_work(torch.cat([key, value], -1), self._cp_group, dim=2)
        both = both.index_select(2, self.once(_order_on, key.device))
        return both[..., : key.shape[-1]], both[..., key.shape[-1] :]

    def lineage(self, segment: int) -> list[int]:
        """The segment's ancestors from the root on, and itself."""
        lineage = [segment]
        while (parent := self.segments[lineage[-1]].parent) is not None:
            lineage.append(parent)
        return lineage[::-1]

    @cached_property
    def positions(self) -> NDArray[np.int64]:
        runs = zip(self.depths, self.segments, strict=True)
        return np.concatenate([depth + np.arange(segment.length) for depth, segment in runs])

    @cached_property
    def own_tokens(self) -> NDArray[np.int64]:
        """Those that this rank has queries for, in its order."""
        return np.concatenate([self.starts[index] + np.arange(start, stop) for index, start, stop in self.spans])

    @cached_property
    def subtree_ends(self) -> NDArray[np.int64]:
        """Segments lie in depth-first order, so the tokens that see a token are one run: from it to this end."""
        ends = self.starts[1:]
        for index, (_, parent) in reversed(list(enumerate(self.segments))):
            if parent is not None:
                ends[parent] = max(ends[parent], ends[index])
        return np.repeat(ends, [segment.length for segment in self.segments])

    def horizons(self, window: int | None) -> NDArray[np.int64]:
        """The last token that each of this rank's sees. It lies in the same segment."""
        ahead = self.lookahead.get(window is not None)
        return self.own_tokens if ahead is None else self.own_tokens + ahead[self.own_tokens]

    def once(self, work: Callable[..., T], *arguments: Hashable) -> T:
        """`work(self, *arguments)`, worked out by the first layer that asks and shared with the others."""
        if (work, arguments) not in self._memo:
            self._memo[work, arguments] = work(self, *arguments)
        return self._memo[work, arguments]


def _order_on(context: ForwardContext, device: torch.device) -> Tensor:
    return on_device(np.asarray(context._gathered_order), device)


# Not an argument of the model, because many models do not hand extra arguments down.
_current: ContextVar[ForwardContext] = ContextVar("context")


def current_context() -> ForwardContext:
    return _current.get()


@contextmanager
def using_context(context: ForwardContext) -> Iterator[None]:
    token = _current.set(context)
    try:
        yield
    finally:
        _current.reset(token)


def on_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """From pinned memory, so that the host does not wait for the GPU's queue to drain."""
    tensor = torch.from_numpy(np.array(array, order="C"))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
