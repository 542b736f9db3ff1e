"""The routers' balance loss, as transformers defines it, over all tokens of the global batch.

With f the share of routing choices that an expert gets, and p its mean probability, the loss is E * sum(f * p) over
the E experts. f has no gradient. So once a first pass has counted it, the loss is a sum over tokens like any other.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from meshtune.components.config.tree import listed
from meshtune.components.errors import UserError
from meshtune.components.model.forward_context import ForwardContext, current_context, on_device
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
    return _without_own_loss(copy.deepcopy(config))


def _without_own_loss(config: Any) -> Any:
    if setting(config.get_text_config(), "output_router_logits"):
        config.get_text_config().output_router_logits = False
    return config


def _balance_loss(choices: Tensor, probabilities: Tensor) -> Tensor:
    """From each expert's share of the choices and its mean probability."""
    return len(choices) * (choices * probabilities).sum()


class BalanceLoss:
    @classmethod
    def of(cls, model: Any, device: torch.device) -> Self | None:
        """Takes the model while it is still whole."""
        balance = cls(model, device) if coefficient(model.config) else None
        _without_own_loss(model.config)  # That one would balance each micro-batch by itself.
        return balance

    def __init__(self, model: Any, device: torch.device) -> None:
        config, routers = model.config.get_text_config(), _routers(model)
        self.weight, self._layers = coefficient(config), len(routers)
        self._top_k: int = setting(config, "num_experts_per_tok")
        self._experts: int = max(setting(config, name) or 0 for name in _EXPERT_COUNTS)
        if not routers or not self._top_k or not self._experts:
            raise UserError(f"model: the routers of this model's balance loss cannot be found. {WAY_OUT}")
        self._gradient = _trial_gradient(self._experts, device)
        """Of the loss, by one token's probability of each expert."""
        self._totals: Tensor | None = None
        self._terms: list[Tensor] | None = None
        for layer, (router, position) in enumerate(routers.items()):
            router.register_forward_hook(partial(self._on_logits, layer, position))

    def count(
        self, forward_passes: Callable[[], object], over_ranks: Callable[[Tensor], Tensor], tokens: int, scale: float
    ) -> dict[str, Tensor]:
        """Count the routing choices of a global batch of `tokens`, which sets the gradient. Returns the metrics."""
        # How often each expert is chosen, and its summed probability.
        self._totals = self._gradient.new_zeros(self._layers, 2, self._experts, dtype=torch.float64)
        forward_passes()
        totals, self._totals = over_ranks(self._totals), None
        choices, probabilities = totals.mean(0) / tokens
        self._gradient = (scale * self.weight * self._experts * choices / (tokens * self._layers)).float()
        load = totals[:, 0].max() * self._experts / (tokens * self._top_k)
        return {"balance_loss": _balance_loss(choices, probabilities), "max_expert_load": load}

    def attached_to(self, forward: Callable[[], Tensor]) -> Tensor:
        """What `forward` returns, be it a loss or a stage's hidden states. Its backward pass takes this loss's too."""
        self._terms = []
        output = forward()
        terms, self._terms = self._terms, None
        return _AttachAuxiliaryLoss.apply(output, torch.stack(terms)) if terms else output

    @torch.compiler.disable
    def _on_logits(self, layer: int, position: int, _router: nn.Module, _args: Any, output: Any) -> None:
        logits = output if isinstance(output, Tensor) else output[position]
        probabilities = logits.float().flatten(0, -2).softmax(-1)
        occurrences = current_context().once(_occurrences, logits.device)
        if self._totals is not None:
            chosen = _chosen(probabilities, self._top_k)
            self._totals[layer] += occurrences.double() @ torch.stack([chosen, probabilities]).double()
        elif torch.is_grad_enabled():
            # Activation checkpointing wants the same operations when it runs a block again, but not their result.
            term = occurrences @ (probabilities @ self._gradient)
            if self._terms is not None:
                self._terms.append(term)


def _occurrences(context: ForwardContext, device: torch.device) -> Tensor:
    return on_device(context.occurrences.astype("float32"), device)


class _AttachAuxiliaryLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, terms: Tensor) -> Tensor:
        ctx.ones = torch.ones_like(terms)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, ctx.ones


def _trial_gradient(experts: int, device: torch.device) -> Tensor:
    """What holds until the first count. It is steeper than a real one, so that a fault shows beside the token loss."""
    return torch.linspace(-1, 1, experts, device=device)


def trial_loss(output: Any, config: Any) -> Tensor | float:
    """The loss with that gradient, from a stock model's output for one sample. Refuses another definition."""
    if not coefficient(config):
        return 0.0
    top_k = setting(config.get_text_config(), "num_experts_per_tok")
    if getattr(output, "router_logits", None) and getattr(output, "aux_loss", None) is not None and top_k:
        probabilities = torch.cat([logits.flatten(0, -2) for logits in output.router_logits]).softmax(-1)
        ours = _balance_loss(_chosen(probabilities, top_k).mean(0), probabilities.mean(0))
        if torch.allclose(ours, output.aux_loss, rtol=1e-4):
            return probabilities.sum(0) @ _trial_gradient(probabilities.shape[1], probabilities.device)
    raise UserError(f"model: this model defines its balance loss in a way that cannot be made exact. {WAY_OUT}")


def _chosen(probabilities: Tensor, top_k: int) -> Tensor:
    return torch.zeros_like(probabilities).scatter_(1, probabilities.topk(top_k).indices, 1)


def _routers(model: nn.Module) -> dict[nn.Module, int]:
    """The modules that transformers records router logits from, and the place of those in their outputs."""
    found: dict[Any, int] = {}
    for owner in model.modules():
        recorders = (getattr(type(owner), "_can_record_outputs", None) or {}).get("router_logits", [])
        for recorder in listed(recorders):
            kind, place = getattr(recorder, "target_class", recorder), getattr(recorder, "layer_name", None) or ""
            for name, module in owner.named_modules():
                if isinstance(kind, type) and isinstance(module, kind) and place.strip(".") in name:
                    found[module] = getattr(recorder, "index", 1)
    return found
