"""The routers' balance loss, as transformers defines it, over all tokens of the global batch.

With f the share of routing choices that an expert gets, and p its mean probability, the loss is E * sum(f * p) over
the E experts. f has no gradient. So once a first pass has counted it, the loss is a sum over tokens like any other.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshtune.components.errors import UserError
from meshtune.components.model.forward_context import current_context
from meshtune.components.model.settings import setting

WAY_OUT = "Set model.overrides.output_router_logits=false to train on the token loss alone."
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")


def coefficient(config: Any) -> float:
    """The balance loss's weight. 0 unless the model's config asks for that loss."""
    config = config.get_text_config()
    if not setting(config, "output_router_logits"):
        return 0.0
    return setting(config, "router_aux_loss_coef") or setting(config, "aux_loss_coef") or 0.0


def for_inference(config: Any) -> Any:
    """Without the balance loss, which transformers would go on computing while it generates, and fail at."""
    config = copy.deepcopy(config)
    turn_off_own_loss(config)
    return config


def turn_off_own_loss(config: Any) -> None:
    if setting(config.get_text_config(), "output_router_logits"):
        config.get_text_config().output_router_logits = False


def balance_loss(choices: Tensor, probabilities: Tensor) -> Tensor:
    """From each expert's share of the choices and its mean probability."""
    return len(choices) * (choices * probabilities).sum()


class Balance:
    def __init__(self, model: Any, device: torch.device) -> None:
        """Takes the model while it is still whole."""
        config = model.config.get_text_config()
        self._top_k: int = setting(config, "num_experts_per_tok")
        self.experts: int = max(setting(config, name) or 0 for name in _EXPERT_COUNTS)
        self.prices = torch.zeros(self.experts, device=device)
        """What the loss rises by with one token's probability of each expert."""
        self._totals: Tensor | None = None
        routers = _routers(model)
        if not routers or not self._top_k or not self.experts:
            raise UserError(f"model: the routers of this model's balance loss cannot be found. {WAY_OUT}")
        self._layers = len(routers)
        for layer, (router, position) in enumerate(routers.items()):
            router.register_forward_hook(partial(self._on_logits, layer, position))

    def count(self, forward_passes: Callable[[], object]) -> Tensor:
        """[layers, 2, experts]: how often each expert is chosen on this rank, and its summed probability."""
        self._totals = totals = self.prices.new_zeros(self._layers, 2, self.experts, dtype=torch.float64)
        try:
            forward_passes()
        finally:
            self._totals = None
        return totals

    def settle(self, totals: Tensor, tokens: int, weight: float) -> Tensor:
        """Set the prices for `weight` times the loss. Returns the loss, and the busiest expert's relative load."""
        choices, probabilities = totals.mean(0) / tokens
        self.prices = (weight * self.experts * choices / (tokens * self._layers)).float()
        load = totals[:, 0].max() * self.experts / (tokens * self._top_k)
        return torch.stack([balance_loss(choices, probabilities), load])

    @torch.compiler.disable
    def _on_logits(self, layer: int, position: int, _router: nn.Module, _args: Any, output: Any) -> None:
        logits, layout = output if isinstance(output, Tensor) else output[position], current_context()
        probabilities = logits.float().flatten(0, -2).softmax(-1)
        if self._totals is not None:
            chosen = _chosen(probabilities, self._top_k)
            self._totals[layer] += layout.occurrences.double() @ torch.stack([chosen, probabilities]).double()
        elif torch.is_grad_enabled():
            # Activation checkpointing wants the same operations when it runs a block again, but not their result.
            loss = layout.occurrences @ (probabilities @ self.prices)
            if layout.side_losses is not None:
                layout.side_losses.append(loss)


def also_minimising(output: Tensor, side_losses: Sequence[Tensor]) -> Tensor:
    """`output`, whose backward pass now also takes the gradients of the side losses, whatever stage it ends."""
    return _AlsoMinimise.apply(output, torch.stack(list(side_losses))) if side_losses else output


class _AlsoMinimise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, side_losses: Tensor) -> Tensor:
        ctx.ones = torch.ones_like(side_losses)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, ctx.ones


def own_probabilities(output: Any, config: Any) -> Tensor:
    """[layers x tokens, experts], from a stock model's output for one sample. Refuses another definition."""
    top_k = setting(config.get_text_config(), "num_experts_per_tok")
    if getattr(output, "router_logits", None) and getattr(output, "aux_loss", None) is not None and top_k:
        probabilities = torch.cat([logits.flatten(0, -2) for logits in output.router_logits]).softmax(-1)
        ours = balance_loss(_chosen(probabilities, top_k).mean(0), probabilities.mean(0))
        if torch.allclose(ours, output.aux_loss, rtol=1e-4):
            return probabilities
    raise UserError(f"model: this model defines its balance loss in a way that cannot be made exact. {WAY_OUT}")


def _chosen(probabilities: Tensor, top_k: int) -> Tensor:
    return torch.zeros_like(probabilities).scatter_(1, probabilities.topk(top_k).indices, 1)


def _routers(model: nn.Module) -> dict[nn.Module, int]:
    """The modules that transformers records router logits from, and the place of those in their outputs."""
    found: dict[Any, int] = {}
    for owner in model.modules():
        recorders = (getattr(type(owner), "_can_record_outputs", None) or {}).get("router_logits", [])
        for recorder in recorders if isinstance(recorders, list) else [recorders]:
            kind, place = getattr(recorder, "target_class", recorder), getattr(recorder, "layer_name", None) or ""
            for name, module in owner.named_modules():
                if isinstance(kind, type) and isinstance(module, kind) and place.strip(".") in name:
                    found[module] = getattr(recorder, "index", 1)
    return found
