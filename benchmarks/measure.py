"""Peak memory over a stretch of code. On the CPU this needs Linux."""

import re
from pathlib import Path
from typing import ClassVar, Self

import torch


class PeakMemory:
    # Makes glibc hand large blocks back at once, so that resident memory follows the tensors that are alive.
    ENVIRONMENT: ClassVar[dict[str, str]] = {"MALLOC_MMAP_THRESHOLD_": "65536"}

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"

    def __enter__(self) -> Self:
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        else:
            Path("/proc/self/clear_refs").write_text("5")
        self.start_gib = self._peak_gib()
        return self

    def __exit__(self, *_: object) -> None:
        self.peak_gib = self._peak_gib()
        self.rise_gib = self.peak_gib - self.start_gib

    def _peak_gib(self) -> float:
        if self._on_gpu:
            return torch.cuda.max_memory_allocated() / 2**30
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20
