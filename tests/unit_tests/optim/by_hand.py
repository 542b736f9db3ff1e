"""AdamW and Muon written out in float64, with each weight's settings from a plain function of its name."""

import torch

from tests.reference import ADAM


def orthogonalized(matrices, eps):
    """Newton-Schulz is a polynomial of the singular values, so this never runs the iteration on a matrix."""
    left, values, right = torch.linalg.svd(matrices, full_matrices=False)
    values = values / values.norm(dim=-1, keepdim=True).clamp(min=eps)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left @ torch.diag_embed(values) @ right


class ByHand:
    def __init__(self, model, settings_of, schedule=(1, 1, 1)):
        """`settings_of` gives a weight's changes to `ADAM`, with `muon` for that update, or None to freeze it."""
        self.weights, self.schedule, self.steps = {}, schedule, 0
        for name, weight in model.named_parameters():
            if weight.requires_grad and (settings := settings_of(name)) is not None:
                self.weights[weight] = ADAM | settings, torch.zeros(2, *weight.shape, dtype=torch.float64)
            weight.requires_grad_(weight in self.weights)

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for weight, (settings, (mean, square)) in self.weights.items():
            gradient, rate = weight.grad.double(), settings["lr"] * self.schedule[self.steps - 1]
            if settings.get("muon"):
                momentum, (rows, columns) = settings.get("momentum", 0.95), weight.shape[-2:]
                mean.copy_(momentum * mean + (1 - momentum) * gradient)
                ahead = momentum * mean + (1 - momentum) * gradient
                update = orthogonalized(ahead, settings["eps"]) * max(1, rows / columns) ** 0.5
            else:
                first, second = settings.get("betas", (0.9, 0.999))
                mean.copy_(first * mean + (1 - first) * gradient)
                square.copy_(second * square + (1 - second) * gradient**2)
                spread = (square / (1 - second**self.steps)).sqrt()
                update = mean / (1 - first**self.steps) / (spread + settings["eps"])
            weight.copy_(weight.double() * (1 - rate * settings["weight_decay"]) - rate * update)

    def zero_grad(self):
        for weight in self.weights:
            weight.grad = None
