"""The user's optimizer, and its learning rate."""

import inspect
import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from meshtune.components.config.schema import LrSchedulerConfig, OptimizerConfig
from meshtune.components.config.targets import optimizer_class
from meshtune.components.errors import UserError, first_line


def build_optimizer(config: OptimizerConfig, parameters: Iterable[nn.Parameter]) -> Optimizer:
    target, arguments = optimizer_class(config), config.arguments
    is_adam = isinstance(target, type) and issubclass(target, torch.optim.Adam)
    has_fused_kernel = is_adam and "fused" in inspect.signature(target).parameters
    if has_fused_kernel and not {"fused", "foreach", "differentiable"} & arguments.keys():
        arguments["fused"] = True
    try:
        optimizer = target(list(parameters), **arguments)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"optimizer: {config.target} refuses these weights or arguments: {first_line(error)}") from None
    if not isinstance(optimizer, Optimizer):
        raise UserError(f"optimizer._target_: {config.target} should return a torch.optim.Optimizer.")
    if any(group["lr"] != config.lr for group in optimizer.param_groups):
        raise UserError(f"optimizer._target_: {config.target} sets rates of its own, which the schedule would replace.")
    return optimizer


def check_optimizer(config: OptimizerConfig, device: torch.device, is_sharded: bool) -> None:
    """Try the optimizer on a toy matrix, so that a bad value is found before the model loads."""
    toy = torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(0)).to(device)
    try:
        _after_two_steps(config, [toy], config.lr)  # A huge rate overflows in some kernels.
        whole = _after_two_steps(config, [toy])
    except UserError:
        raise
    except Exception as error:  # The target is the user's, and so is whatever it raises.
        raise UserError(f"optimizer: {config.target} fails with {config.arguments}: {first_line(error)}") from None
    if is_sharded and not torch.allclose(whole, _after_two_steps(config, toy.chunk(2, dim=1)), atol=1e-6):
        raise UserError(
            f"optimizer._target_: {config.target} updates a weight from all of its elements, so sharding would change "
            "the result. Use distributed.strategy=ddp with tp_size=1, or an element-wise optimizer such as AdamW."
        )


def _after_two_steps(config: OptimizerConfig, shards: Iterable[Tensor], rate: float = 0.1) -> Tensor:
    """Each shard stacks a weight and its gradient."""
    gradients = {nn.Parameter(weight.clone()): gradient for weight, gradient in shards}
    optimizer = build_optimizer(config, gradients)
    set_learning_rate(optimizer, rate)
    for _ in range(2):
        for parameter, gradient in gradients.items():
            parameter.grad = gradient * parameter.detach()
        optimizer.step()
    return torch.cat(list(gradients)).detach()


def set_learning_rate(optimizer: Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate


def learning_rate(config: LrSchedulerConfig, peak: float, step: int, total_steps: int) -> float:
    """A pure function of the step, so there is no state to lose. The warm-up ends at `peak`; no step is at 0."""
    start = config.warmup_steps(total_steps)
    if step <= start and config.init_lr is not None:
        return config.init_lr + (peak - config.init_lr) * (step - 1) / start
    if step <= start:
        return peak * step / start
    if config.lr_decay_style == "constant":
        return peak
    end = config.lr_decay_steps or total_steps
    if config.lr_decay_style == "wsd":
        start = max(start, end - (config.wsd_decay_steps or math.ceil(end / 10)))
    progress = min(1, max(0, step - 1 - start) / max(1, end - start))
    remaining = (1 + math.cos(math.pi * progress)) / 2 if config.lr_decay_style == "cosine" else 1 - progress
    return config.min_lr + (peak - config.min_lr) * remaining
