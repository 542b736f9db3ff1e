"""What the memory benchmarks share. On the CPU they need Linux."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Self

import torch


def run_workers(ranks: int, folder: Path, command: list[str], gpus: bool) -> list[float]:
    """Run a script under torchrun, and return what it left in `folder`/result.json."""
    environment = os.environ | {"MESHTUNE_CACHE": str(folder), "OMP_NUM_THREADS": "1"}
    # Makes glibc hand large blocks back at once, so that resident memory follows the tensors that are alive.
    environment["MALLOC_MMAP_THRESHOLD_"] = "65536"
    if not gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    subprocess.run([*launcher, *command], env=environment, check=True)
    return json.loads((folder / "result.json").read_text())


class PeakMemory:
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
