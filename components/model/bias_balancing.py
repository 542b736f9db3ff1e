"""Balancing experts without a loss, as DeepSeek-V3 does: a bias steers the router's choice away from the busy ones.

It follows the sign of a whole number, counted over all tokens of the global batch, so no layout can change it.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshtune.components.errors import UserError
from meshtune.components.model.forward_context import ForwardContext, current_context, on_device
from meshtune.components.model.structure import fused_experts

_BIAS_NAMES = ("e_score_correction_bias", "expert_bias")


class BiasBalancing:
    def __init__(self, model: nn.Module, rate: float, device: torch.device) -> None:
        """Takes the model while it is still whole."""
        self._rate, layers = rate, fused_experts(model)
        biases = {name: bias for name, bias in model.named_buffers() if name.endswith(_BIAS_NAMES)}
        self._loads: dict[str, Tensor] = {}
        for name, layer in layers.items():
            for bias in (bias for bias in biases if bias.startswith(f"{name.rpartition('.')[0]}.")):
                self._loads[bias] = torch.zeros(biases[bias].numel(), dtype=torch.int64, device=device)
                layer.register_forward_pre_hook(partial(self._on_choices, bias))
        self.names = list(self._loads)
        if not self._loads:
            raise UserError("model.router_bias_rate: this model's routers have no bias buffer to balance. Set it to 0.")

    def reset(self) -> None:
        torch._foreach_zero_(list(self._loads.values()))

    def update(self, held: Mapping[str, Tensor], over_ranks: Callable[[Tensor], Tensor]) -> None:
        """A collective. A pipeline rank holds the biases of its own blocks only."""
        totals = over_ranks(torch.cat(list(self._loads.values())))
        for name, loads in zip(self._loads, totals.split(list(map(len, self._loads.values()))), strict=True):
            if name in held:
                held[name].add_((loads.sum() - len(loads) * loads).sign().view_as(held[name]), alpha=self._rate)

    @torch.compiler.disable
    def _on_choices(self, name: str, _layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        # Passes that only score do not count, and neither does a block that runs again for its backward pass.
        context, choices = current_context(), inputs[1]
        if torch.is_grad_enabled() and name not in (counted := context.once(_counted)):
            counted.add(name)
            occurrences = on_device(context.occurrences, choices.device).repeat_interleave(choices.shape[1])
            self._loads[name].scatter_add_(0, choices.flatten(), occurrences)


def _counted(_context: ForwardContext) -> set[str]:
    return set()
