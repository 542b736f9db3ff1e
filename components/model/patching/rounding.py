"""Linear layers that round what they multiply, with torchao's casts: to FP8, or as quantization-aware training does.

No scale is shared by two tokens, so none depends on the micro-batch.
"""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.distributed.device_mesh import DeviceMesh

from meshtune.components.config.quantization import EXACT_FP8_RECIPE, Fp8Config, QatConfig
from meshtune.components.errors import UserError, import_extra
from meshtune.components.model.lora import is_adapter_weight
from meshtune.components.model.structure import blocks

logger = logging.getLogger(__name__)

Cuts = tuple[DeviceMesh | None, DeviceMesh | None]
"""The ranks that share a layer's input features, and its output features."""
_ROUTERS = {"gate", "router"}


class Rounding:
    def __init__(self, model: nn.Module, config: Fp8Config | QatConfig, device: torch.device) -> None:
        """Takes the model while it is still whole, and only chooses the layers."""
        self._config, self._device, self.is_fp8 = config, device, isinstance(config, Fp8Config)
        self.steps_done = 0
        key = "fp8" if self.is_fp8 else "qat"
        import_extra("torchao", extra="fp8", needed_for=key)
        self._linear = {
            name: layer
            for prefix, block in blocks(model).items()
            for name, layer in block.named_modules(prefix=prefix)
            if type(layer) is nn.Linear and not is_adapter_weight(name)
        }
        self.layers = [name for name, layer in self._linear.items() if self._takes(name, layer)]
        if not self.layers:
            need = (
                "sizes that 16 divides, outside fp8.filter_fqns" if self.is_fp8 else "rows that qat.groupsize divides"
            )
            raise UserError(
                f"{key}: no linear layer of this model has {need}. Change that, or set {key}.enabled=false."
            )
        if self.is_fp8 and not self._emulates and torch.cuda.get_device_capability(device) < (8, 9):
            raise UserError(f"fp8: the {torch.cuda.get_device_name(device)} has no FP8. Set fp8.enabled=false.")

    def announce(self) -> None:
        config, layers = self._config, f"{len(self.layers)} of the blocks' {len(self._linear)} linear layers"
        if isinstance(config, QatConfig):
            logger.info("Quantization-aware training (%s) of %s.", config.quantizer_type, layers)
            return
        emulated = ", emulated, which is slower than without it" if self._emulates else ""
        logger.info("FP8 in %s%s. Shared prefixes are computed for each sample.", layers, emulated)
        if config.recipe_name != EXACT_FP8_RECIPE:
            logger.warning(
                "fp8.recipe_name: %s shares scales between tokens, so its gradients would depend on the micro-batch. "
                "%s runs instead.",
                *(config.recipe_name, EXACT_FP8_RECIPE),
            )

    def apply(self, model: nn.Module, cuts: Mapping[str, Cuts]) -> None:
        config = self._config
        quantizers = _fake_quantizers(config) if isinstance(config, QatConfig) else None
        for name in self.layers:
            layer = model.get_submodule(name)
            if name.endswith(".base_layer"):  # The shortcut of a LoRA layer would never call it.
                vars(model.get_submodule(name.removesuffix(".base_layer"))).pop("forward", None)
            if quantizers:
                layer.forward = partial(self._fake_quantized, layer, *quantizers)
            else:
                layer.forward = partial(_in_fp8, layer, _fp8_cast(self._emulates), cuts.get(name, (None, None)))

    @property
    def _emulates(self) -> bool:
        return self._device.type == "cpu" or getattr(self._config, "emulate", False)

    def _takes(self, name: str, layer: nn.Linear) -> bool:
        if _ROUTERS.intersection(
            name.split(".")
        ):  # A router, or a layer inside one. Rounding would change its choices.
            return False
        if isinstance(self._config, QatConfig):
            return layer.in_features % self._config.groupsize == 0
        is_filtered = any(part in name for part in self._config.filter_fqns)
        return not (is_filtered or layer.in_features % 16 or layer.out_features % 16)

    def _fake_quantized(self, layer: Any, of_input: Any, of_weight: Any, input: Tensor) -> Tensor:
        if self.steps_done < getattr(self._config, "fake_quant_after_n_steps", 0):
            return nn.functional.linear(input, layer.weight, layer.bias)
        return nn.functional.linear(of_input(input) if of_input else input, of_weight(layer.weight), layer.bias)


def _fake_quantizers(config: QatConfig) -> tuple[Any, Any]:
    """Of the input and the weight. They keep no state, so all layers share them."""
    from torchao.quantization.qat import linear

    has_int8 = config.quantizer_type == "int8_dynact_int4weight"
    kind = (
        linear.Int8DynActInt4WeightQATLinear if has_int8 else partial(linear.Int4WeightOnlyQATLinear, inner_k_tiles=2)
    )
    layer = kind(32 * config.groupsize, 1, device="meta", groupsize=config.groupsize)
    return layer.activation_fake_quantizer, layer.weight_fake_quantizer


Cast = Callable[[Tensor, str, int | None, DeviceMesh | None], Tensor]


def _fp8_cast(emulate: bool) -> Cast:
    from torchao.float8 import GemmInputRole, LinearMMConfig, ScaledMMConfig, ScalingGranularity
    from torchao.float8.config import e4m3_dtype
    from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic

    matmuls = LinearMMConfig(*(ScaledMMConfig(emulate, is_forward, False, True) for is_forward in (True, False, False)))

    def cast(tensor: Tensor, role: str, along: int | None, cut_over: DeviceMesh | None) -> Tensor:
        """With one scale for each run `along` that dimension, or one in all. It is the same however the run is cut."""
        return hp_tensor_to_float8_dynamic(
            tensor,
            e4m3_dtype,
            matmuls,
            reduce_amax=cut_over is not None,
            device_mesh=cut_over,
            gemm_input_role=GemmInputRole[role],
            scaling_granularity=ScalingGranularity.TENSORWISE if along is None else ScalingGranularity.AXISWISE,
            axiswise_dim=along,
            round_scales_to_power_of_2=True,
        )

    return cast


def _in_fp8(layer: Any, cast: Cast, cuts: Cuts, input: Tensor) -> Tensor:
    output = _Fp8Matmul.apply(input, layer.weight, cast, cuts)
    return output if layer.bias is None else output + layer.bias


class _Fp8Matmul(torch.autograd.Function):
    """torchao's own layer would take a shard's largest value for the whole row's."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, cast: Cast, cuts: Cuts) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.cast, ctx.cuts = cast, cuts
        output = torch.mm(
            cast(input.reshape(-1, weight.shape[1]), "INPUT", -1, cuts[0]), cast(weight.T, "WEIGHT", 0, cuts[0])
        )
        return output.view(*input.shape[:-1], -1).detach()  # Not a view, which no model could then change in place.

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        (input, weight), (of_inputs, of_outputs) = ctx.saved_tensors, ctx.cuts
        rows, for_input = grad.reshape(-1, len(weight)), None
        if ctx.needs_input_grad[0]:
            rounded = ctx.cast(weight, "WEIGHT", None, of_outputs if of_inputs is None else of_inputs)
            for_input = torch.mm(ctx.cast(rows, "GRAD_OUTPUT", -1, of_outputs), rounded).view(input.shape)
        # The weight's gradient is a sum over the tokens, which is why it is not rounded.
        return for_input, rows.T @ input.reshape(len(rows), -1) if ctx.needs_input_grad[1] else None, None, None
