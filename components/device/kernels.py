"""Kernels from `torch.compile`. Each is compiled and tried when it is first needed, at the sizes it is needed for.

So none is ever compiled outside a trial, whatever a layout, a model's layers or validation make of those sizes.
"""

import functools
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from meshtune.components.errors import first_line

logger = logging.getLogger(__name__)

Function = Callable[..., Any]
# The compiler tunes a kernel for the length that it sees first. Results are compared at the second.
TYPICAL_ROWS, _COMPARED_ROWS = 2048, 67
# That fusion holds for a range of lengths, so a micro-batch outside it would be compiled anew.
INDUCTOR_OPTIONS = {"triton.mix_order_reduction": False}


class WrongResultError(Exception):
    pass


def compiles_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """In fp32 the matmuls take nearly all of the time, and on the CPU other shortcuts do the same work."""
    return device.type == "cuda" and dtype == torch.bfloat16


def passes(trial: Callable[[], object], name: str, cost: str) -> bool:
    """Run a trial, which may be in the middle of a forward pass, and warn if it fails."""
    try:
        # Activation checkpointing would count what the trial saves, and miss it when it runs the block again.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            trial()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A missing compiler, too little shared memory, an unsupported head size...
        _warn_once(f"{name} cannot be used here ({type(error).__name__}: {first_line(error)}). {cost}")
        return False
    return True


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


class Kernel:
    """A function of tensors and plain values, compiled once for all lengths."""

    def __init__(self, function: Any, name: str, cost: str) -> None:
        self.function, self._name, self._cost = function, name, cost
        self.variants: dict[Hashable, Function | None] = {}
        """None where the trial has failed."""

    def variant(self, rows: Sequence[Tensor], others: Sequence[Any], trial: Callable[[Function], None]) -> Any:
        """For these arguments, in which only the first dimension of each of `rows` may change. None if it fails."""
        signature = (
            torch.is_grad_enabled(),
            *(_kind(tensor, tensor.shape[1:]) for tensor in rows),
            *(_kind(other, other.shape) if isinstance(other, Tensor) else other for other in others),
        )
        if signature not in self.variants:
            # Only tests get here on a CPU, where generating the code would take minutes.
            compiled = self.compile("inductor", INDUCTOR_OPTIONS) if rows[0].is_cuda else self.compile("aot_eager")
            with _outside_modes():
                is_right = passes(lambda: trial(compiled), self._name, self._cost)
            self.variants[signature] = _outside_modes()(compiled) if is_right else None
        return self.variants[signature]

    def compile(self, backend: Any, options: dict[str, Any] | None = None) -> Function:
        # Dynamo allows a code object eight variants in a process, so each gets a copy of its own.
        copy = FunctionType(self.function.__code__.replace(), self.function.__globals__)
        # Sizes and numbers stay constants, but for the lengths that the trial marks.
        return torch.compile(copy, dynamic=False, fullgraph=True, backend=backend, options=options)


@contextmanager
def _outside_modes() -> Iterator[None]:
    """Such as the one that watches for dropout. The compiler would trace it, and no kernel draws anything."""
    with ExitStack() as undo:
        for _ in torch.overrides._get_current_function_mode_stack():
            undo.enter_context(torch.overrides._pop_mode_temporarily())
        yield


def _kind(tensor: Tensor, shape: torch.Size) -> Hashable:
    return type(tensor), shape, tensor.dtype, tensor.device, tensor.requires_grad


class RowKernel(Kernel):
    """A formula that treats each row alone. Compiled, it makes one pass over memory where eager mode makes many."""

    def __call__(self, rows: Sequence[Tensor], *others: Any, compiled: bool) -> Any:
        if not compiled or len(rows[0]) < 2:  # The compiler takes no row and one row for cases of their own.
            return self.function(*rows, *others)
        kernel = self.variant(rows, others, functools.partial(self._trial, rows, others)) or self.function
        return kernel(*map(packed, rows), *others)

    def _trial(self, rows: Sequence[Tensor], others: Sequence[Any], kernel: Function) -> None:
        def arguments(count: int) -> list[Any]:
            chosen = torch.arange(count, device=rows[0].device) % len(rows[0])
            own = [_leaf_like(tensor, packed(tensor.detach()[chosen])) for tensor in rows]
            for tensor in own:
                of_any_length(tensor, 0)
            return own + [_leaf_like(other, other) if isinstance(other, Tensor) else other for other in others]

        outputs_and_gradients(kernel, arguments(TYPICAL_ROWS))
        compare(kernel, self.function, arguments(_COMPARED_ROWS))


def row_kernel(name: str) -> Callable[[Function], RowKernel]:
    cost = "That part runs unfused, which gives the same result and costs up to a tenth of the speed."
    return lambda function: RowKernel(function, f"The fused {name}", cost)


def packed(tensor: Tensor) -> Tensor:
    """Strides are compiled in, and `contiguous` leaves that of a dimension of size 1 as it finds it."""
    return tensor.contiguous().view(-1).view(tensor.shape)


def of_any_length(tensor: Tensor, *dims: int) -> None:
    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)


def _leaf_like(original: Tensor, values: Tensor) -> Tensor:
    """Outside the model's graph, so that no gradient of a trial reaches a weight."""
    if isinstance(original, torch.nn.Parameter):
        return torch.nn.Parameter(values.detach(), original.requires_grad)
    return values.detach().requires_grad_(original.requires_grad)


def compare(kernel: Function, plain: Function, arguments: Sequence[Any]) -> None:
    """Raise unless the kernel's outputs and gradients are, but for rounding, those of `plain` in fp32."""
    precise = [
        _leaf_like(given, given.float()) if isinstance(given, Tensor) and given.is_floating_point() else given
        for given in arguments
    ]
    tolerance = max(1e-4, 4 * torch.finfo(arguments[0].dtype).eps)
    results = outputs_and_gradients(kernel, arguments), outputs_and_gradients(plain, precise)
    for found, expected in zip(*results, strict=True):
        if not (found - expected).norm() <= tolerance * expected.norm():
            raise WrongResultError("its results differ from those of the plain form")


def outputs_and_gradients(function: Function, arguments: Sequence[Any]) -> list[Tensor]:
    result = function(*arguments)
    outputs = [result] if isinstance(result, Tensor) else list(result)
    if not (ends := [output for output in outputs if output.requires_grad]):
        return outputs
    generator = torch.Generator(ends[0].device).manual_seed(0)
    directions = [torch.randn(end.shape, generator=generator, device=end.device).to(end.dtype) for end in ends]
    inputs = [given for given in arguments if isinstance(given, Tensor) and given.requires_grad]
    return [*(output.detach() for output in outputs), *torch.autograd.grad(ends, inputs, directions)]
