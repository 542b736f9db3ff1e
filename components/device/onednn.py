"""oneDNN's fp32 matmul, for the CPUs on which it is faster than MKL's, which torch would use.

The choice follows from the CPU and never from a timing. The two round differently, and a resumed run has to get the
library that it started with. This file holds our use of torch's private operator.
"""

import functools
import logging
import os

import torch
from torch import Tensor, nn

from meshtune.components.device.kernels import WrongResultError, passes
from meshtune.components.errors import UserError

logger = logging.getLogger(__name__)

VARIABLE = "MESHTUNE_MATMUL"
# Each new shape has its kernel generated, which a small product would not repay.
_FEWEST_ROWS, _FEWEST_WEIGHTS = 64, 2**16


def wanted() -> str:
    if (choice := os.environ.get(VARIABLE) or "auto") not in ("auto", "onednn", "torch"):
        raise UserError(f"{VARIABLE} is {choice!r}. Set it to auto, onednn or torch.")
    return choice


def set_up(dtype: torch.dtype) -> None:
    """For a run on the CPU, before any kernel. In bf16, torch uses oneDNN of its own accord."""
    if dtype == torch.bfloat16:
        _limit_kernel_caches()
    else:
        _is_chosen(wanted())


def takes(left: Tensor, right: Tensor) -> bool:
    if torch.compiler.is_compiling() or not (_is_plain_fp32(left) and _is_plain_fp32(right)):
        return False
    is_large = left.numel() >= _FEWEST_ROWS * left.shape[-1] and right.numel() >= _FEWEST_WEIGHTS
    return (is_large or wanted() != "auto") and _is_chosen(wanted())


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    if left.stride(-1) != 1:
        left = left[None].contiguous()[0]  # torch transposes a bare matrix on one thread.
    if not right.T.is_contiguous():
        right = right.contiguous()  # With gaps between its rows, it would get oneDNN's slow reference kernel.
    return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")


def _is_plain_fp32(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu
    return is_plain and tensor.dtype == torch.float32 and tensor.numel() > 0


@functools.cache
def _is_chosen(choice: str) -> bool:
    if choice == "torch" or (choice == "auto" and not _mkl_leaves_avx512_unused()):
        return False
    _limit_kernel_caches()
    if not passes(_trial, "oneDNN's fp32 matmul", "torch's is used, which gives the same result but for rounding."):
        return False
    reason = f"{VARIABLE} says so" if choice == "onednn" else "MKL does not use AVX-512 on AMD's CPUs"
    logger.info("Matmuls in fp32 use oneDNN, since %s.", reason)
    return True


def _mkl_leaves_avx512_unused() -> bool:
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    if not has_both or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    return bool(torch.cpu.get_capabilities().get("sse4a"))  # Only AMD has these instructions.


def _limit_kernel_caches() -> None:
    """oneDNN keeps a thousand kernels, one per shape, and they split the heap.

    A micro-batch seldom has the length of an earlier one, so only its own few kernels are worth keeping. oneDNN and
    torch's wrapper of it each read their limit once, at their first kernel.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")


def _trial() -> None:
    """`ONEDNN_DEFAULT_FPMATH_MODE` can let it round its inputs to fewer bits."""
    left, right = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    exact = left.double() @ right.double()
    if not (product(left, right) - exact).norm() <= 1e-6 * exact.norm():
        raise WrongResultError("it does not compute in true fp32")
