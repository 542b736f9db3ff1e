"""Which samples each optimizer step trains on. Nothing here knows about ranks."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from meshtune.components.data.sample import Sample
from meshtune.components.data.tokenizing.store import TokenStore


def permutation(size: int, seed: int, purpose: str) -> NDArray[np.int64]:
    """A random order for each seed and purpose. `RandomState` is the generator that NumPy promises never to change."""
    return np.random.RandomState(list(f"{seed} {purpose}".encode())).permutation(size)


@dataclass(frozen=True, eq=False)
class Part:
    """One dataset's samples, grouped into the units that a batch counts: single samples, pairs, chats or packs."""

    label: str
    store: TokenStore
    samples: NDArray[np.int64]
    """Indices into the store, unit after unit."""
    bounds: NDArray[np.int64]
    """Where in `samples` each unit starts, and where the last one ends."""
    quota: int
    """Units per epoch. In a weighted mix, that is more or fewer than there are."""
    shuffle: bool = False
    share: float | None = None
    """Of a mix with a stream in it. That has no epochs: the quotas are only as large as the run needs."""
    block_digests: tuple[str, ...] = ()
    """Of a stream, whose units are in the order of its first pass. A longer run has more of them."""

    @property
    def num_units(self) -> int:
        return len(self.bounds) - 1

    def unit(self, index: int) -> list[Sample]:
        return [self.store[sample] for sample in self.samples[self.bounds[index] : self.bounds[index + 1]].tolist()]

    def units_of_epoch(self, epoch: int, seed: int, place: int) -> NDArray[np.int64]:
        # Each epoch goes on where the last one stopped, so no unit comes again before all the others have come.
        passes, units = np.divmod(np.arange((epoch - 1) * self.quota, epoch * self.quota), self.num_units)
        if not self.shuffle:
            return units
        if self.share or self.block_digests:  # The order must not depend on the quota.
            orders = [self._order_of_pass(number, seed, place) for number in range(passes[0], passes[-1] + 1)]
            return np.stack(orders)[passes - passes[0], units]
        chosen = permutation(self.num_units, seed, f"cycle of part {place}")[units]
        return chosen[permutation(self.quota, seed, f"epoch {epoch} of part {place}")]

    def _order_of_pass(self, number: int, seed: int, place: int) -> NDArray[np.int64]:
        if self.block_digests and not number:
            return np.arange(self.num_units)
        return permutation(self.num_units, seed, f"pass {number} of part {place}")


Mix = tuple[Part, ...]


class GlobalBatches:
    """`batches[step]` is a pure function of the data, the seed and the step. Steps and epochs count from 1."""

    def __init__(self, data: Mix, batch_size: int, seed: int, repeats: int = 1) -> None:
        """Each batch is that of `repeats` steps in a row."""
        self._parts, self._batch_size, self._seed, self.repeats = data, batch_size, seed, repeats
        self.steps_per_epoch = -(-sum(part.quota for part in data) // batch_size) * repeats
        self._order: tuple[int, NDArray[np.int64]] | None = None

    def epoch(self, step: int) -> int:
        if step < 1:
            raise IndexError(f"steps count from 1, but got {step}")
        return (step - 1) // self.steps_per_epoch + 1

    def __getitem__(self, step: int) -> list[Sample]:
        epoch = self.epoch(step)
        if self._order is None or self._order[0] != epoch:
            self._order = epoch, self._epoch_order(epoch)
        start = (step - 1) % self.steps_per_epoch // self.repeats * self._batch_size
        batch = self._order[1][start : start + self._batch_size].tolist()
        return [sample for place, unit in batch for sample in self._parts[place].unit(unit)]

    def _epoch_order(self, epoch: int) -> NDArray[np.int64]:
        """The epoch's (part, unit) pairs in order."""
        places = np.repeat(np.arange(len(self._parts)), [part.quota for part in self._parts])
        if times := [(np.arange(part.quota) + 0.5) / part.share for part in self._parts if part.share]:
            places = places[np.argsort(np.concatenate(times), kind="stable")]  # Each comes at its own steady rate.
        elif any(part.shuffle for part in self._parts):
            places = places[permutation(len(places), self._seed, f"epoch {epoch}")]
        units = np.empty_like(places)
        for place, part in enumerate(self._parts):
            units[places == place] = part.units_of_epoch(epoch, self._seed, place)
        return np.stack([places, units], axis=1)
