"""Context parallelism: each rank runs some of a micro-batch's tokens, and attends to everyone's keys and values."""

from typing import NamedTuple

import numpy as np
from torch.distributed import ProcessGroup

from meshtune.components.data.batching.micro_batch import MicroBatch
from meshtune.components.model.forward_context import ForwardContext, Span

# A document shorter than this per piece is not worth cutting: its attention is cheap, and each piece is a call.
SHORTEST_PIECE = 64


class LocalShare(NamedTuple):
    """Takes this rank's tokens out of a micro-batch. They keep their true positions and their labels."""

    group: ProcessGroup | None = None
    multiple: int = 1
    """Sequence parallelism needs their number to be a multiple of its own."""

    def __call__(self, batch: MicroBatch) -> tuple[MicroBatch, ForwardContext]:
        rank, size = (0, 1) if self.group is None else (self.group.rank(), self.group.size())
        batch = batch.padded(-len(batch) % (size * self.multiple))
        if size == 1:
            return batch, ForwardContext(batch.segments)
        spans = assign_spans([segment.length for segment in batch.segments], size)
        tokens = [ForwardContext(batch.segments, of_rank).own_tokens for of_rank in spans]
        gathered_order = np.argsort(np.concatenate(tokens))
        return batch.of_tokens(tokens[rank]), ForwardContext(batch.segments, spans[rank], self.group, gathered_order)


def assign_spans(lengths: list[int], ranks: int) -> list[list[Span]]:
    """Give each rank equally many tokens, and about equally much attention.

    Later tokens attend to more, so a long segment is cut in 2 x `ranks` pieces, and each rank takes one from either
    end. Short segments, and the few tokens left over from the long ones, are shared out as one run.
    """
    spans: list[list[Span]] = [[] for _ in range(ranks)]
    rest = []
    for segment, length in enumerate(lengths):
        piece = length // (2 * ranks)
        piece = piece if piece >= SHORTEST_PIECE else 0
        for index in range(2 * ranks if piece else 0):
            spans[min(index, 2 * ranks - 1 - index)].append(Span(segment, index * piece, (index + 1) * piece))
        rest.append(Span(segment, 2 * ranks * piece, length))

    quota, assigned = sum(span.stop - span.start for span in rest) // ranks, 0
    for segment, start, stop in rest:
        while start < stop:
            count = min(stop - start, quota - assigned % quota)
            spans[assigned // quota].append(Span(segment, start, start + count))
            start, assigned = start + count, assigned + count
    return spans
