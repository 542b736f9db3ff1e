"""Rotary position embeddings as one kernel, or on the CPU in two passes each way. Autograd would make a dozen."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from meshtune.components.device.kernels import row_kernel

_NAME = "apply_rotary_pos_emb"


def fuse(module: nn.Module, compiled: bool = False) -> None:
    if "forward" not in vars(module) and (forward := _with_our_rope(type(module).forward, compiled)):
        module.forward = MethodType(forward, module)


def _with_our_rope(forward: Callable[..., Any], compiled: bool) -> FunctionType | None:
    """Models call a global of their file. A copy of the forward gets other globals, so other models keep theirs."""
    bare = inspect.unwrap(forward)
    if not isinstance(bare, FunctionType) or _NAME not in bare.__code__.co_names:
        return None
    stock = bare.__globals__.get(_NAME)
    if stock is None or not _rotates_halves(stock):
        return None

    def ours(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 4 or not _fits(*args) or not (compiled or args[0].dtype == torch.float32):
            return stock(*args, **kwargs)
        query, key, cos, sin = args
        if query.is_cpu and not compiled:
            return _Rope.apply(*args)
        rows = query.squeeze(0).transpose(0, 1), key.squeeze(0).transpose(0, 1), cos.squeeze(0), sin.squeeze(0)
        return tuple(states.transpose(0, 1).unsqueeze(0) for states in _rotated(rows, compiled=compiled))

    copy = FunctionType(bare.__code__, bare.__globals__ | {_NAME: ours}, None, bare.__defaults__, bare.__closure__)
    copy.__kwdefaults__ = bare.__kwdefaults__
    return copy


@functools.cache
def _rotates_halves(stock: Callable[..., Any]) -> bool:
    """Others pair neighbouring features, or take the angles in another form."""
    generator = torch.Generator().manual_seed(0)
    given = [torch.randn(shape, generator=generator) for shape in [(1, 2, 3, 8)] * 2 + [(1, 3, 8)] * 2]
    try:
        pairs = zip(stock(*(tensor.clone() for tensor in given)), _Rope.apply(*given), strict=True)
        return all(torch.allclose(theirs, ours, atol=1e-6) for theirs, ours in pairs)
    except (RuntimeError, TypeError, ValueError, IndexError, AttributeError):  # It wants other arguments.
        return False


def _fits(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """The whole head of one run of tokens turns, by angles that are not learnt."""
    is_alike = all(tensor.dtype == query.dtype and len(tensor) == 1 for tensor in (query, key, cos, sin))
    turns_all = query.shape[2:] == key.shape[2:] == cos.shape[1:] == sin.shape[1:] and query.ndim == 4
    return is_alike and turns_all and not (cos.requires_grad or sin.requires_grad)


@row_kernel("RoPE")
def _rotated(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """[tokens, heads, head size], which is how the projections leave them."""
    halves = [(states, *states.chunk(2, -1)) for states in (query, key)]
    return tuple(
        whole * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None] for whole, first, second in halves
    )


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        cos, (first, second) = cos.unsqueeze(1), sin.unsqueeze(1).chunk(2, -1)
        ctx.save_for_backward(cos, first, second)
        return tuple(_turned(states, cos, first, second, -1) for states in (query, key))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        cos, first, second = ctx.saved_tensors
        return *(_turned(grad, cos, second, first, 1) for grad in grads), None, None


def _turned(states: Tensor, cos: Tensor, into_first: Tensor, into_second: Tensor, sign: int) -> Tensor:
    result = states * cos
    (first, second), (new_first, new_second) = states.chunk(2, -1), result.chunk(2, -1)
    new_first.addcmul_(second, into_first, value=sign)
    new_second.addcmul_(first, into_second, value=-sign)
    return result
