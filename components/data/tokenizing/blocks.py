"""A stream is prepared in blocks of rows. Their sizes are fixed, so a longer run only adds blocks."""

from collections.abc import Iterator
from typing import NamedTuple

# A block is also how far rows are shuffled. Small ones come first, so that a short run reads little.
_FIRST, _LARGEST = 256, 8192
ROWS_TO_HOLD_OUT_FROM = 4096
"""A block ends here."""


class Demand(NamedTuple):
    """How much of a stream a run needs."""

    units: int
    """What a batch counts: samples, pairs, rows or packs."""
    pack_size: int
    after_rows: int
    """These first rows are not counted on, because some are held out."""

    def is_met(self, units: int, tokens: int) -> bool:
        return (tokens // self.pack_size if self.pack_size else units) >= self.units


def block_sizes() -> Iterator[int]:
    rows = 0
    while True:
        yield (size := min(max(rows, _FIRST), _LARGEST))
        rows += size
