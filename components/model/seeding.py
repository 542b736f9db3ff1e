"""torch's generator, in a state that no rank, and nothing that was drawn before, has a part in."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def seed_of(name: str, seed: int) -> int:
    """For a weight or a layer, so that its values do not depend on which others are drawn."""
    return zlib.crc32(name.encode(), seed)


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """That of the CPU, and that of `device`. Afterwards they are as they were."""
    gpus = [device] if device and device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        yield
