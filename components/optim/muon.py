"""`torch.optim.Muon`'s update for the hidden matrices, wherever their parts lie, and AdamW for all other weights.

torch's own class takes only whole, two-dimensional weights, and always orthogonalizes in bf16. That turns the last
digits of fp32 gradients, in which layouts differ, into a hundredth of the update.
"""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

logger = logging.getLogger(__name__)

Transform = Callable[[Tensor, Tensor], Tensor]
"""Takes a rank's part of a weight, which only tells which one it is, and a whole matrix or stack of them."""

_ALSO_FOR_ADAMW = ("lr", "weight_decay", "eps")


class Matrices(NamedTuple):
    """The weights that Muon updates."""

    parts: Sequence[Tensor]
    transform_gradients: Callable[[Transform], None]
    """Replaces each part's gradient with that part of what the function makes of the whole gradient."""

    @classmethod
    def among(cls, weights: Sequence[Tensor]) -> "Matrices":
        """Of weights that are not sharded."""
        matrices = [weight for weight in weights if weight.ndim == 2]

        def transform_gradients(transform: Transform) -> None:
            for weight in matrices:
                weight.grad = transform(weight, weight.grad)  # type: ignore[arg-type]

        return cls(matrices, transform_gradients)


class Muon(Optimizer):
    """Its state is split as the weights are. A step overwrites the matrices' gradients."""

    def __init__(self, params: Sequence[Tensor], matrices: Matrices, **arguments: Any) -> None:
        of_adamw = {"betas": arguments.pop("betas")} if "betas" in arguments else {}
        # torch's class checks the arguments, some only in a step, and fills in its defaults.
        toy = nn.Parameter(torch.ones(1, 1))
        toy.grad = torch.ones_like(toy)
        stock = torch.optim.Muon([toy], **arguments)
        stock.step()
        given = {"weight_decay": stock.defaults["weight_decay"]} | arguments
        of_adamw |= {key: given[key] for key in _ALSO_FOR_ADAMW if key in given}
        self._adamw, self._matrices = torch.optim.AdamW([toy], fused=True, **of_adamw), matrices
        hidden = set(matrices.parts)
        groups = [
            {"params": [one for one in params if one in hidden], "is_muon": True, **stock.defaults},
            {"params": [one for one in params if one not in hidden], "is_muon": False, **self._adamw.defaults},
        ]
        super().__init__(groups, stock.defaults | self._adamw.defaults)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self._adamw.param_groups = [group for group in self.param_groups if not group["is_muon"]]
        self._adamw.state = self.state
        self._adamw.step()

        group_of = {weight: group for group in self.param_groups if group["is_muon"] for weight in group["params"]}
        for weight, group in group_of.items():
            if not (state := self.state[weight]):
                state["momentum_buffer"] = torch.zeros_like(weight)
            average = state["momentum_buffer"].lerp_(weight.grad, 1 - group["momentum"])
            weight.grad.lerp_(average, group["momentum"] if group["nesterov"] else 1)
        self._matrices.transform_gradients(lambda weight, whole: _direction(whole, group_of[weight]))
        for weight, group in group_of.items():
            weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(weight.grad, alpha=group["lr"])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The first release gave every weight to Muon, which worked where all were matrices, as under LoRA."""
        state = dict(state_dict["state"])
        others = [index for group in state_dict["param_groups"] if not group["is_muon"] for index in group["params"]]
        if moved := [state.pop(index) for index in others if "momentum_buffer" in state.get(index, ())]:
            logger.warning("%d weight(s) outside the hidden layers go on with AdamW instead of Muon.", len(moved))
        super().load_state_dict(state_dict | {"state": state})


def _direction(matrices: Tensor, group: dict[str, Any]) -> Tensor:
    rows, columns = matrices.shape[-2:]
    stack = matrices.reshape(-1, rows, columns)
    # The iteration costs the square of the number of rows.
    stack = _newton_schulz(stack.mT, group).mT if rows > columns else _newton_schulz(stack, group)
    if group["adjust_lr_fn"] == "match_rms_adamw":
        return stack.mul_(0.2 * math.sqrt(max(rows, columns))).reshape(matrices.shape)
    return stack.mul_(math.sqrt(max(1, rows / columns))).reshape(matrices.shape)


def _newton_schulz(stack: Tensor, group: dict[str, Any]) -> Tensor:
    """Each matrix with its singular values brought near 1."""
    a, b, c = group["ns_coefficients"]
    stack = stack / torch.linalg.matrix_norm(stack, keepdim=True).clamp(min=group["eps"])
    for _ in range(group["ns_steps"]):
        gram = stack @ stack.mT
        stack = torch.baddbmm(stack, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), stack, beta=a)
    return stack
