"""The large matmuls: a plain one, one that adds to a sum, which is what a weight's gradient is, and that of experts."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from meshtune.components.device import onednn
from meshtune.components.device.kernels import WrongResultError, passes

_BLOCK = 2048


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Outside autograd. `left` may have more dimensions."""
    if onednn.takes(left, right):
        return onednn.product(left, right, bias)
    return torch.nn.functional.linear(left, right.T, bias)


def add_product(total: Tensor, left: Tensor, right: Tensor, scale: float = 1, overwrite: bool = False) -> None:
    """`overwrite` is for the first term, and spares a pass of zeros."""
    beta = 0 if overwrite else 1
    if onednn.takes(left, right):
        for block, term in _in_blocks(total, left, right):
            _add(block, term, scale, overwrite)
    elif left.dtype == total.dtype:
        total.addmm_(left, right, beta=beta, alpha=scale)
    elif _matmul_can_add(total.device):
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, alpha=scale, out=total)
    elif overwrite and scale != 1:
        total.copy_(left @ (right * scale))
    else:
        _add(total, left @ right, scale, overwrite)


def _in_blocks(total: Tensor, left: Tensor, right: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """oneDNN cannot add to a sum, and the product of a whole head would take as much memory as that sum."""
    is_wide = total.shape[1] > len(total)
    for start in range(0, max(total.shape), _BLOCK):
        cut, whole = slice(start, start + _BLOCK), slice(None)
        rows, columns = (whole, cut) if is_wide else (cut, whole)
        yield total[rows, columns], onednn.product(left[rows], right[:, columns])


def _add(total: Tensor, term: Tensor, scale: float, overwrite: bool) -> None:
    if overwrite:
        total.copy_(term if scale == 1 else term.mul_(scale))
    else:
        total.add_(term, alpha=scale)


def grouped_matmul(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Each run of rows, up to its end, times its own matrix."""
    rows = rows.to(matrices.dtype)
    has_kernel = rows.is_cpu or torch.cuda.get_device_capability(rows.device) >= (8, 0)
    if has_kernel and suits_grouped_kernel(matrices):
        return torch.nn.functional.grouped_mm(rows.contiguous(), matrices, offs=ends)
    runs = rows.tensor_split(ends[:-1].tolist())
    return torch.cat([run @ matrix for run, matrix in zip(runs, matrices, strict=True)])


def suits_grouped_kernel(matrices: Tensor) -> bool:
    """It needs rows of whole 16-byte words, which a small or cut expert may not have."""
    return not any(size % 8 for size in matrices.shape[1:])


@functools.cache
def _matmul_can_add(device: torch.device) -> bool:
    """cuBLAS can, so that the product is never rounded or stored. torch's checks of that call differ by version."""

    def trial() -> None:
        left = (torch.arange(64 * 64, device=device) % 7).view(64, 64).bfloat16()
        total = torch.full((64, 64), torch.nan, device=device)
        for beta in (0, 1):
            torch.addmm(total, left.T, left, out_dtype=torch.float32, beta=beta, alpha=0.5, out=total)
        if not torch.equal(total, left.float().T @ left.float()):
            raise WrongResultError("it gives another sum")

    cost = "They are added in a pass of their own, which costs about a tenth of the speed in full fine-tuning."
    return device.type == "cuda" and passes(trial, "The matmul that sums gradients in fp32", cost)
