"""Running stock code on weights that are held in NF4.

While a block runs, its weights are plain floats. Where autograd would keep one for the backward pass, it keeps the
bytes instead. So any forward works as it is, be it peft's, a shortcut or the experts' grouped matmul.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshtune.components.device.collectives import own_part
from meshtune.components.model.patching.wrappers import viewing_parameters
from meshtune.components.model.structure import blocks, fused_experts

Unpack = Callable[[Tensor], Tensor]


def unpack_while_running(model: nn.Module, unpackers: Mapping[str, Unpack], recomputed: bool) -> None:
    """`recomputed` blocks keep nothing anyway, and activation checkpointing needs the same hooks for itself."""
    # Experts come first: they may be gathered later than their block.
    units, in_blocks = [*fused_experts(model), *blocks(model)], tuple(f"{name}." for name in blocks(model))
    members: dict[str, dict[str, Unpack]] = defaultdict(dict)
    for name, unpack in unpackers.items():
        layer = name.removesuffix(".weight").removesuffix(".base_layer")
        unit = next((unit for unit in units if name.startswith(f"{unit}.")), layer)
        members[unit][name.removeprefix(f"{unit}.")] = unpack
    for unit, own in members.items():
        _unpacking(model.get_submodule(unit), own, not (recomputed and f"{unit}.".startswith(in_blocks)))


def _unpacking(module: nn.Module, unpackers: dict[str, Unpack], keeps_bytes: bool) -> None:
    remakers: dict[int, Callable[[], Tensor]] = {}

    def view(unpack: Unpack, packed: Tensor) -> Tensor:
        weight = unpack(packed)
        remakers[own_part(weight).untyped_storage().data_ptr()] = lambda: own_part(unpack(packed))
        return nn.Parameter(weight, requires_grad=False)

    def save(tensor: Tensor) -> Callable[[], Tensor]:
        is_plain = type(tensor) in (Tensor, nn.Parameter)
        if not (is_plain and (remake := remakers.get(tensor.untyped_storage().data_ptr()))):
            kept = tensor.detach()
            return lambda: kept
        place = tensor.shape, tensor.stride(), tensor.storage_offset()
        return lambda: remake().as_strided(*place)

    viewing_parameters(module, {name: partial(view, unpack) for name, unpack in unpackers.items()})
    forward = module.forward

    @torch.compiler.disable(recursive=False)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        try:
            with torch.autograd.graph.saved_tensors_hooks(save, lambda load: load()) if keeps_bytes else nullcontext():
                return forward(*args, **kwargs)
        finally:
            remakers.clear()

    module.forward = wrapped
