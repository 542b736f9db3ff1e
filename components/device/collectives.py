"""Differentiable collectives. Each is a pair: what happens to a tensor, and what happens to its gradient."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor


def own_part(tensor: Tensor) -> Tensor:
    """What this rank holds of a tensor that may be cut over ranks."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def sum_value(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """Every rank holds a term of a sum, and gets the total."""
    return _Pair.apply(tensor, partial(_all_reduce, group), _keep)


def sum_gradient(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """Every rank holds the same value, and is about to use it for its own part of the work."""
    return _Pair.apply(tensor, _keep, partial(_all_reduce, group))


def gather_for_same_work(tensor: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    """Every rank gets the whole, and does the same with it."""
    return _Pair.apply(tensor, partial(_all_gather, group, dim), partial(_own_part, group, dim))


def gather_for_split_work(tensor: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    """Every rank gets the whole, and uses it for its own part of the work."""
    return _Pair.apply(tensor, partial(_all_gather, group, dim), partial(_reduce_scatter, group, dim))


def split(tensor: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    """Every rank holds the same value, and keeps its own part."""
    return _Pair.apply(tensor, partial(_own_part, group, dim), partial(_all_gather, group, dim))


def sum_and_split(tensor: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    """Every rank holds a term of a sum, and gets its own part of the total."""
    return _Pair.apply(tensor, partial(_reduce_scatter, group, dim), partial(_all_gather, group, dim))


def exchange(tensor: Tensor, group: ProcessGroup, sent: list[int], received: list[int]) -> Tensor:
    """Every rank sends each rank some consecutive rows. The lists say how many go to, and come from, each."""
    return _Pair.apply(tensor, partial(_all_to_all, group, sent, received), partial(_all_to_all, group, received, sent))


class _Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, on_value: Callable[[Tensor], Tensor], on_gradient: Any) -> Tensor:
        ctx.on_gradient = on_gradient
        return on_value(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.on_gradient(gradient), None, None


def _keep(tensor: Tensor) -> Tensor:
    return tensor


def _all_reduce(group: ProcessGroup, tensor: Tensor) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _all_gather(group: ProcessGroup, dim: int, tensor: Tensor) -> Tensor:
    parts = list(tensor.new_empty(group.size(), *tensor.shape))
    dist.all_gather(parts, tensor.contiguous(), group)
    return torch.cat(parts, dim)


def _reduce_scatter(group: ProcessGroup, dim: int, tensor: Tensor) -> Tensor:
    parts = [part.contiguous() for part in tensor.chunk(group.size(), dim)]
    total = torch.empty_like(parts[0])
    dist.reduce_scatter(total, parts, group=group)
    return total


def _all_to_all(group: ProcessGroup, sent: list[int], received: list[int], tensor: Tensor) -> Tensor:
    rows = tensor.new_empty(sum(received), *tensor.shape[1:])
    dist.all_to_all_single(rows, tensor.contiguous(), received, sent, group)
    return rows


def _own_part(group: ProcessGroup, dim: int, tensor: Tensor) -> Tensor:
    return tensor.chunk(group.size(), dim)[group.rank()].clone(memory_format=torch.contiguous_format)


def own_rows(count: int, group: dist.ProcessGroup) -> range:
    """This rank's share of a table, as `Shard(0)` cuts it."""
    size = -(-count // group.size())
    return range(group.rank() * size, count)[:size]
