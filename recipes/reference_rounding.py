"""The plain reference's NF4, FP8 and quantization-aware layers. Like it, they share no code with training."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn


def in_nf4(weight: Tensor) -> Tensor:
    """From the QLoRA paper's definition, without double quantization."""
    tail = 1 - (1 / 32 + 1 / 30) / 2
    below, above = (torch.special.ndtri(torch.linspace(0.5, tail, count)) for count in (8, 9))
    values = (torch.cat([-below[1:].flip(0), above]) / above[-1]).to(weight.device)
    blocks = nn.functional.pad(weight.flatten(), (0, -weight.numel() % 64)).view(-1, 64)
    scales = blocks.abs().amax(1, keepdim=True)
    nearest = values[torch.bucketize((blocks / scales).nan_to_num(), (values[1:] + values[:-1]) / 2)]
    return (nearest * scales).flatten()[: weight.numel()].view(weight.shape)


def use_fp8(model: nn.Module, layers: Collection[str], recipe: str) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = replace(Float8LinearConfig.from_recipe_name(recipe), emulate=True)
    convert_to_float8_training(model, config=config, module_filter_fn=lambda _, name: name in layers)


def use_qat(model: Any, layers: Collection[str], quantizer_type: str, groupsize: int) -> None:
    from torchao.quantization.qat import linear

    for name in layers:
        plain = model.get_submodule(name)
        if quantizer_type == "int4_weight_only":
            layer = linear.Int4WeightOnlyQATLinear(32 * groupsize, 1, groupsize=groupsize)
        else:
            layer = linear.Int8DynActInt4WeightQATLinear(groupsize, 1, groupsize=groupsize)
        layer.weight, layer.bias = plain.weight, plain.bias
        model.set_submodule(name, layer)


def switch_qat(model: nn.Module, is_on: bool) -> None:
    for layer in model.modules():
        if type(layer).__name__.endswith("FakeQuantizer"):
            vars(layer)["enabled"] = is_on


@contextmanager
def nudged(model: nn.Module, exact: Collection[str]) -> Iterator[None]:
    """Activations move by a little more than fp32 rounds them, so a few cross an edge of a coarser rounding."""
    weights = {weight: weight.data for name, weight in model.named_parameters() if name.rpartition(".")[0] not in exact}
    generator = torch.Generator().manual_seed(0)
    for weight, values in weights.items():
        weight.data = values * (1 + 1e-5 * torch.randn(values.shape, generator=generator).to(values.device))
    try:
        yield
    finally:
        for weight, values in weights.items():
            weight.data = values
