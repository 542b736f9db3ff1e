"""The update that `verify` compares with: one optimizer for each group, on whole weights.

Like `reference.py`, it shares no code with training.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


class PlainOptimizers:
    def __init__(self, target: Callable[..., Optimizer], peak: float, dtype: torch.dtype) -> None:
        """`peak` is that of the schedule, and `dtype` the run's precision."""
        self._target, self._peak, self._dtype = target, peak, dtype
        self._optimizers: list[tuple[Optimizer, float]] = []

    def add(self, weights: dict[str, Tensor], arguments: dict[str, Any], matrices: Collection[str]) -> None:
        """With `matrices`, the target is Muon."""
        hidden = [weight for name, weight in weights.items() if name in matrices]
        others = [weight for name, weight in weights.items() if name not in matrices]
        target, share = self._target, arguments["lr"] / self._peak if self._peak else 1
        if target is getattr(torch.optim, "Muon", None):
            settings = {key: value for key, value in arguments.items() if key != "betas"}
            settings = target([torch.zeros(1, 1)], **settings).defaults
            self._optimizers += [(_Muon(hidden, settings, self._dtype), share)] if hidden else []
            arguments = {key: value for key, value in arguments.items() if key in ("lr", "eps", "betas")}
            target, arguments = torch.optim.AdamW, arguments | {"weight_decay": settings["weight_decay"]}
        self._optimizers += [(target(others, **arguments), share)] if others else []

    def step(self, lr: float) -> float:
        """Returns the norm of what the run's precision changes in the update."""
        for optimizer, share in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr * share
            optimizer.step()
            optimizer.zero_grad()
        return sum(one.squared_rounding for one, _ in self._optimizers if isinstance(one, _Muon)) ** 0.5


class _Muon(Optimizer):
    """The formula of torch's documentation, in fp32, on one matrix at a time."""

    def __init__(self, weights: list[Tensor], settings: dict[str, Any], rounded_to: torch.dtype) -> None:
        super().__init__(weights, settings)
        self._rounded_to, self.squared_rounding = rounded_to, 0.0

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,), self.squared_rounding = self.param_groups, 0.0
        momentum = group["momentum"]
        for weight in group["params"]:
            state, (rows, columns) = self.state[weight], weight.shape[-2:]
            state["average"] = momentum * state.get("average", 0) + (1 - momentum) * weight.grad
            ahead = momentum * state["average"] + (1 - momentum) * weight.grad
            directions = (ahead if group["nesterov"] else state["average"]).view(-1, rows, columns)
            matches_adamw = group["adjust_lr_fn"] == "match_rms_adamw"
            rate = group["lr"] * (0.2 * max(rows, columns) ** 0.5 if matches_adamw else max(1, rows / columns) ** 0.5)
            weight *= 1 - group["lr"] * group["weight_decay"]
            for matrix, direction in zip(weight.view(-1, rows, columns), directions, strict=True):
                update = self._orthogonalized(direction)
                matrix -= rate * update
                if self._rounded_to != update.dtype:
                    rounded = self._orthogonalized(direction.to(self._rounded_to))
                    self.squared_rounding += (rate * (rounded - update).norm().item()) ** 2

    def _orthogonalized(self, matrix: Tensor) -> Tensor:
        if matrix.shape[0] > matrix.shape[1]:
            return self._orthogonalized(matrix.T).T
        a, b, c = self.defaults["ns_coefficients"]
        matrix = matrix / matrix.norm().clamp(min=self.defaults["eps"])
        for _ in range(self.defaults["ns_steps"]):
            gram = matrix @ matrix.T
            matrix = a * matrix + (b * gram + c * gram @ gram) @ matrix
        return matrix
