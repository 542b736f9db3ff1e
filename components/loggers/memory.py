"""How much memory this process has needed."""

import resource
import sys

import torch


def peak_memory_gib(device: torch.device) -> float:
    """Allocated memory on a GPU; resident memory on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
