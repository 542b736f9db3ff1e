"""Grouping samples into packs of at most a given number of tokens."""

from bisect import bisect_left, insort
from collections.abc import Sequence

_LOOKAHEAD = 1000


def pack(lengths: Sequence[int], size: int) -> tuple[list[int], list[int]]:
    """The samples' positions, pack after pack, and the bounds between the packs.

    Samples are taken in order, until the next would leave room for no other. Then the longest that fits is pulled
    forward from those behind it. That fills packs as well as sorting by length, without grouping like lengths.
    """
    order: list[int] = []
    bounds = [0]
    taken = bytearray(len(lengths))
    waiting: list[tuple[int, int]] = []  # (-length, position), sorted: longest first, then earliest.
    head = horizon = 0
    room = size
    while head < len(lengths):
        while horizon < len(lengths) and len(waiting) < _LOOKAHEAD:
            insort(waiting, (-lengths[horizon], horizon))
            horizon += 1
        shortest = -waiting[-1][0]
        in_order = lengths[head] <= (room if room == size else room - shortest)
        slot = bisect_left(waiting, (-lengths[head], head) if in_order else (-room, 0))
        if slot == len(waiting):
            if room == size:
                raise ValueError(f"a sample of {lengths[head]} tokens cannot fit into a pack of {size}")
            bounds.append(len(order))
            room = size
            continue
        _, position = waiting.pop(slot)
        order.append(position)
        taken[position] = True
        room -= lengths[position]
        while head < len(lengths) and taken[head]:
            head += 1
    return order, [*bounds, len(order)] if order else bounds
