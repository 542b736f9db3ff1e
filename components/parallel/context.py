"""Context parallelism: each rank runs some of a micro-batch's tokens, and attends to everyone's keys and values."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed import ProcessGroup

from meshtune.components.data.batching.micro_batch import MicroBatch
from meshtune.components.device import collectives
from meshtune.components.model.forward_context import ForwardContext, Span

# A document shorter than this per piece is not worth cutting: its attention is cheap, and each piece is a call.
SHORTEST_PIECE = 64


def local_share(batch: MicroBatch, group: ProcessGroup, multiple: int) -> tuple[MicroBatch, ForwardContext]:
    """This rank's tokens, a multiple of `multiple` in number. They keep their true positions and their labels."""
    batch = batch.padded(-len(batch) % (group.size() * multiple))
    spans = deal([segment.length for segment in batch.segments], group.size())
    starts = np.cumsum([0, *(segment.length for segment in batch.segments)])
    tokens = [_token_indices(of_rank, starts) for of_rank in spans]
    gathered_index = np.argsort(np.concatenate(tokens))
    own = tokens[group.rank()]

    owner, local_index = np.divmod(gathered_index[batch.labels[:, 0]], len(own))
    labels = np.column_stack([local_index, batch.labels[:, 1:]])[owner == group.rank()]
    order = torch.from_numpy(gathered_index)

    def gather(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        nonlocal order
        order = order.to(key.device, non_blocking=True)
        both = collectives.gather_for_split_work(torch.cat([key, value], -1), group, dim=2).index_select(2, order)
        return both[..., : key.shape[-1]], both[..., key.shape[-1] :]

    share = MicroBatch(batch.input_ids[own], batch.positions[own], batch.segments, labels, batch.occurrences[own])
    return share, ForwardContext(batch.segments, spans[group.rank()], gather)


def deal(lengths: list[int], ranks: int) -> list[list[Span]]:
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

    quota, dealt = sum(span.stop - span.start for span in rest) // ranks, 0
    for segment, start, stop in rest:
        while start < stop:
            count = min(stop - start, quota - dealt % quota)
            spans[dealt // quota].append(Span(segment, start, start + count))
            start, dealt = start + count, dealt + count
    return spans


def _token_indices(spans: list[Span], starts: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.concatenate([starts[span.segment] + np.arange(span.start, span.stop) for span in spans])
