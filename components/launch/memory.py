"""How much memory a device has. Unlike what is free, that is the same on every rank and at every start."""

import os

import torch


def total_memory(device: torch.device, ranks_per_node: int = 1) -> float:
    """Bytes for each rank. Those on the CPU share their node's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / ranks_per_node
