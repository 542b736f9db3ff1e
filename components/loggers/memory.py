"""How much memory this process has needed."""

import resource
import sys

import torch


def peak_memory_gib(device: torch.device) -> float:
    """Allocated memory on a GPU; resident memory on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def memory_metrics(device: torch.device) -> dict[str, float]:
    """What a GPU reserves beyond what is allocated is lost to fragmentation."""
    reserved = {"peak_reserved_gib": torch.cuda.max_memory_reserved(device) / 2**30} if device.type == "cuda" else {}
    return {"peak_memory_gib": peak_memory_gib(device), **reserved}
