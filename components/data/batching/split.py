"""A global batch to each rank's micro-batches. Every rank works out the whole split, so none has to be told."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, groupby, pairwise, starmap
from typing import Self

import numpy as np
from numpy.typing import NDArray

from meshtune.components.config.distributed import ParallelDims
from meshtune.components.config.schema import StepSchedulerConfig
from meshtune.components.data.batching.micro_batch import MicroBatch
from meshtune.components.data.batching.prefix_tree import flatten, needed_tokens
from meshtune.components.data.batching.sharing import shared_length, sharing_key
from meshtune.components.data.sample import Sample

# Tokens per micro-batch, and how many more it may have of a shared prefix.
TOKEN_BUDGET = {"cpu": (1024, 128), "cuda": (4096, 0)}
# A group that is over the budget stays whole if it is at most this many times its longest sample. Splitting it would
# compute its prompt again and again, and save next to no memory.
GROUP_ALLOWANCE = 1.125


@dataclass(frozen=True)
class BatchSplitter:
    dp_size: int = 1
    max_samples: float = math.inf
    max_tokens: float = math.inf
    """A longer sample gets a micro-batch to itself."""
    flat: bool = True
    """False for a model that has to see each sample alone and whole."""
    share_prefixes: bool = True
    prefix_allowance: int = 0
    """A micro-batch may exceed `max_tokens` by up to this much of a prefix that the next one would have to repeat."""
    whole_samples: bool = False
    """Whether tokens that no label depends on count too, as they do for a balance loss."""
    pp_size: int = 1
    """Each rank gets a multiple of this many micro-batches, which is what fills a pipeline."""

    @classmethod
    def of(cls, scheduler: StepSchedulerConfig, pack_size: int, dims: ParallelDims, device_type: str) -> Self:
        splitter = cls(dims.dp_size, pp_size=dims.pp_size)
        if scheduler.local_batch_size == "auto":
            budget = (scheduler.token_budget, 0) if scheduler.token_budget else TOKEN_BUDGET[device_type]
            max_tokens, allowance = (tokens * dims.cp_size for tokens in budget)
            return replace(splitter, max_tokens=max_tokens, prefix_allowance=allowance)
        if pack_size:
            return replace(splitter, max_tokens=scheduler.local_batch_size * pack_size)
        return replace(splitter, max_samples=scheduler.local_batch_size)

    def split(self, samples: Sequence[Sample], group_size: int = 1) -> list[list[MicroBatch]]:
        """The micro-batches of each data-parallel rank. All ranks get equally many.

        Each `group_size` consecutive samples, such as a pair, stay in one micro-batch if they fit.
        """
        counts = [sample.num_label_tokens for sample in samples]
        numbered = list(zip(samples, accumulate(counts, initial=0), strict=False))
        needed = [index for index, count in enumerate(counts) if count or self.whole_samples]
        if self.flat:
            tokens = {index: needed_tokens(samples[index], self.whole_samples) for index in needed}
            members = self._distribute(samples, tokens, group_size)
            batches = [flatten([numbered[i] for i in own], self.share_prefixes, self.whole_samples) for own in members]
        else:
            members = [[index] for index in needed]
            batches = [MicroBatch.of_sample(*numbered[index]) for index in needed]
        if not (self.flat and self.share_prefixes):  # Each sample is then one segment.
            batches = [
                replace(batch, owners=np.repeat(own, [segment.length for segment in batch.segments]))
                for own, batch in zip(members, batches, strict=True)
            ]
        # Ranks wait for each other at every block, so micro-batches that run side by side should be alike.
        batches.sort(key=len, reverse=True)
        batches += [MicroBatch.label_free()] * (-len(batches) % (self.dp_size * self.pp_size))
        return [batches[rank :: self.dp_size] for rank in range(self.dp_size)]

    def _distribute(
        self, samples: Sequence[Sample], tokens: dict[int, NDArray[np.int64]], group_size: int
    ) -> list[list[int]]:
        """As few rounds of micro-batches as the limits allow, and the largest micro-batch as small as it can be."""
        if not tokens:
            return []
        key = {index: sharing_key(ids, samples[index].images) for index, ids in tokens.items()}.__getitem__

        def common(first: int, second: int) -> int:
            images = samples[first].images, samples[second].images
            return shared_length(tokens[first], tokens[second], *images) if self.share_prefixes else 0

        def size(unit: list[int]) -> int:
            return sum(len(tokens[index]) for index in unit) - sum(starmap(common, pairwise(unit)))

        units: list[list[int]] = []
        for _, indices in groupby(tokens, lambda index: index // group_size):
            group = sorted(indices, key=key)
            room = max(self.max_tokens, GROUP_ALLOWANCE * max(len(tokens[index]) for index in group))
            units += [group] if size(group) <= room and len(group) <= self.max_samples else [[one] for one in group]
        units.sort(key=lambda unit: key(unit[0]))
        lengths, shared = list(map(size, units)), [0] + [common(a[-1], b[0]) for a, b in pairwise(units)]

        def starts(capacity: int) -> list[int]:
            found, filled, count = [0], lengths[0], len(units[0])
            for index in range(1, len(units)):
                added = lengths[index] - shared[index]
                filled, count = filled + added, count + len(units[index])
                overflows = added and filled - min(shared[index], self.prefix_allowance) > capacity
                if overflows or count > self.max_samples:
                    found.append(index)
                    filled, count = lengths[index], len(units[index])
            return found

        limit = int(min(self.max_tokens, sum(lengths)))
        multiple = self.dp_size * self.pp_size
        slots = math.ceil(len(starts(limit)) / multiple) * multiple
        capacity = bisect.bisect_left(range(limit), True, key=lambda room: len(starts(room)) <= slots)
        return [sorted(chain(*units[start:stop]), key=key) for start, stop in pairwise([*starts(capacity), len(units)])]
