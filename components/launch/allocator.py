"""The process's memory: keeping what is freed for the next micro-batch without letting the heap creep, and its peak."""

import ctypes
import functools
import math
import mmap
import os
import platform
import resource
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from meshtune.components.launch.out_of_memory import allocator_settings

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_LARGE_BYTES = 32 * 2**20
_spare_mappings: list[mmap.mmap] = []


@functools.cache
def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and every step would then fault them in again, page by page.

    This holds for the whole process. A user who has tuned malloc through its environment variables keeps that.
    """
    is_tuned = any(name.startswith(("MALLOC_MMAP", "MALLOC_TRIM")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def expand_segments() -> None:
    """Micro-batches differ in size, so on a GPU the blocks that one leaves would not fit the next one's tensors.

    This holds for the whole process. A user who has set up the allocator through its environment variables keeps that.
    """
    if not allocator_settings():
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def large_empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty` for a block that is far larger than those around it, and made anew for each micro-batch.

    Small allocations split the gap that it leaves, so the heap would grow by its size again and again. It gets a
    mapping of its own instead, in huge pages, which the next such block takes over.
    """
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _LARGE_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(shape, dtype=dtype, device=device)
    memory = _mapping(size)
    lease = memoryview(memory)[:size]
    weakref.finalize(lease, _spare_mappings.append, memory)
    # Not a view, which autograd would copy instead of adding to.
    return torch.empty(0, dtype=dtype).set_(torch.frombuffer(lease, dtype=dtype).untyped_storage()).resize_(shape)


def _mapping(size: int) -> mmap.mmap:
    if fitting := [memory for memory in _spare_mappings if len(memory) >= size]:
        _spare_mappings.remove(memory := min(fitting, key=len))
        return memory
    _spare_mappings.clear()
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(OSError):  # A kernel without huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def peak_memory_gib(device: torch.device) -> float:
    """Allocated memory on a GPU; resident memory on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def memory_metrics(device: torch.device) -> dict[str, float]:
    """What a GPU reserves beyond what is allocated is lost to fragmentation."""
    reserved = {"peak_reserved_gib": torch.cuda.max_memory_reserved(device) / 2**30} if device.type == "cuda" else {}
    return {"peak_memory_gib": peak_memory_gib(device), **reserved}
