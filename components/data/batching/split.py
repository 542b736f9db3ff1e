"""A global batch to each rank's micro-batches. Every rank works out the whole split, so none has to be told."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

from meshtune.components.config.distributed import ParallelDims
from meshtune.components.config.schema import StepSchedulerConfig
from meshtune.components.data.batching.micro_batch import MicroBatch
from meshtune.components.data.batching.prefix_tree import common_prefix, flatten, needed_tokens
from meshtune.components.data.sample import Sample

# Tokens per micro-batch, and how many more it may have of a shared prefix.
TOKEN_BUDGET = {"cpu": (1024, 128), "cuda": (4096, 0)}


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

    def split(self, samples: Sequence[Sample]) -> list[list[MicroBatch]]:
        """The micro-batches of each data-parallel rank. All ranks get equally many."""
        needed = [sample for sample in samples if sample.num_label_tokens or self.whole_samples]
        if self.flat:
            batches = [flatten(group, self.share_prefixes, self.whole_samples) for group in self._group(needed)]
        else:
            batches = [MicroBatch.of_sample(sample) for sample in needed]
        # Ranks wait for each other at every block, so micro-batches that run side by side should be alike.
        batches.sort(key=len, reverse=True)
        batches += [MicroBatch.label_free()] * (-len(batches) % (self.dp_size * self.pp_size))
        return [batches[rank :: self.dp_size] for rank in range(self.dp_size)]

    def _group(self, samples: list[Sample]) -> list[list[Sample]]:
        """As few rounds of micro-batches as the limits allow, and the largest micro-batch as small as it can be."""
        if not samples:
            return []
        tokens = {sample: needed_tokens(sample, self.whole_samples) for sample in samples}
        # Big-endian bytes sort as the token sequences do, which puts samples with a common prefix side by side.
        samples = sorted(samples, key=lambda sample: tokens[sample].astype(">u4").tobytes())
        lengths = [len(tokens[sample]) for sample in samples]
        shared = [0] + [common_prefix(tokens[a], tokens[b]) if self.share_prefixes else 0 for a, b in pairwise(samples)]

        def starts(capacity: int) -> list[int]:
            found, filled = [0], lengths[0]
            for index in range(1, len(samples)):
                added = lengths[index] - shared[index]
                filled += added
                overflows = added and filled - min(shared[index], self.prefix_allowance) > capacity
                if overflows or index - found[-1] >= self.max_samples:
                    found.append(index)
                    filled = lengths[index]
            return found

        limit = int(min(self.max_tokens, sum(lengths)))
        multiple = self.dp_size * self.pp_size
        slots = math.ceil(len(starts(limit)) / multiple) * multiple
        capacity = bisect.bisect_left(range(limit), True, key=lambda size: len(starts(size)) <= slots)
        return [samples[start:stop] for start, stop in pairwise([*starts(capacity), len(samples)])]
