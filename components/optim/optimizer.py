"""The user's optimizer, and its learning rate."""

import inspect
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from meshtune.components.config.schema import LrSchedulerConfig, OptimizerConfig, ParamGroupConfig
from meshtune.components.config.targets import optimizer_class
from meshtune.components.errors import UserError, first_line
from meshtune.components.optim.muon import Matrices, Muon

_OWN = "own_settings"


class _OwnSettings(NamedTuple):
    """What `param_groups` says of one of an optimizer's groups."""

    rate_factor: float
    arguments: dict[str, Any]


def is_muon(config: OptimizerConfig) -> bool:
    return optimizer_class(config) is getattr(torch.optim, "Muon", None)


def build_optimizer(
    config: OptimizerConfig,
    parameters: Iterable[nn.Parameter],
    groups: Mapping[nn.Parameter, ParamGroupConfig] | None = None,
    matrices: Matrices | None = None,
) -> Optimizer:
    """`matrices` are for Muon. By default, they are all the parameters of two dimensions."""
    target, arguments, parameters = optimizer_class(config), config.arguments, list(parameters)
    if is_muon(config):
        target, arguments["matrices"] = Muon, matrices or Matrices.among(parameters)
    is_adam = isinstance(target, type) and issubclass(target, torch.optim.Adam)
    has_fused_kernel = is_adam and "fused" in inspect.signature(target).parameters
    if has_fused_kernel and not {"fused", "foreach", "differentiable"} & arguments.keys():
        arguments["fused"] = True
    try:
        optimizer = target(parameters, **arguments)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"optimizer: {config.target} refuses these weights or arguments: {first_line(error)}") from None
    if not isinstance(optimizer, Optimizer):
        raise UserError(f"optimizer._target_: {config.target} should return a torch.optim.Optimizer.")
    if any(group["lr"] != config.lr for group in optimizer.param_groups):
        raise UserError(f"optimizer._target_: {config.target} sets rates of its own, which the schedule would replace.")
    if groups:  # Only now, because a user's function expects a plain list, and may make groups of its own.
        optimizer.param_groups[:] = [part for group in optimizer.param_groups for part in _split(group, groups, config)]
    return optimizer


def _split(
    whole: dict[str, Any], groups: Mapping[nn.Parameter, ParamGroupConfig], config: OptimizerConfig
) -> list[dict[str, Any]]:
    parts: dict[str | None, dict[str, Any]] = {}
    for weight in whole["params"]:
        group = groups.get(weight)
        if (match := group.match if group else None) not in parts:
            own = group.arguments if group else {}
            if unknown := own.keys() - whole.keys():
                raise UserError(f"param_groups: {config.target} cannot set {min(unknown)} for one group. Remove it.")
            factor = own.get("lr", config.lr) / config.lr if config.lr else 1
            parts[match] = whole | own | {"params": [], _OWN: _OwnSettings(factor, own)}
        parts[match]["params"].append(weight)
    return list(parts.values())


def group_values(optimizer: Optimizer) -> dict[str, Any]:
    """Some optimizers count in their parameter groups. What the config sets is left out."""
    if isinstance(optimizer, Muon):
        return {}
    group = optimizer.param_groups[0]
    configured = {*inspect.signature(type(optimizer)).parameters, *_own(group).arguments}
    return {key: value for key, value in group.items() if key not in configured}


def with_group_values(group: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    return group | values | _own(group).arguments


def _own(group: dict[str, Any]) -> _OwnSettings:
    return group.get(_OWN, _OwnSettings(1, {}))


def check_optimizer(
    config: OptimizerConfig, device: torch.device, is_sharded: bool, groups: Sequence[ParamGroupConfig] = ()
) -> None:
    """Try the optimizer on a toy matrix, so that a bad value is found before the model loads."""
    _try(config, device, is_sharded and not is_muon(config))
    for index, group in enumerate(groups):
        try:
            _try(config.with_group(group), device, is_sharded and not is_muon(config))
        except UserError as error:
            raise UserError(f"param_groups.{index}: {str(error).removeprefix('optimizer: ')}") from None


def _try(config: OptimizerConfig, device: torch.device, is_sharded: bool) -> None:
    # Large enough for an optimizer to quantize its state, and cut so that its blocks of 256 come to lie otherwise.
    toy = torch.randn(2, 128, 66, generator=torch.Generator().manual_seed(0)).to(device)
    try:
        _after_two_steps(config, [toy], config.lr)  # A huge rate overflows in some kernels.
        whole = _after_two_steps(config, [toy])
    except UserError:
        raise
    except Exception as error:  # The target is the user's, and so is whatever it raises.
        raise UserError(f"optimizer: {config.target} fails with {config.arguments}: {first_line(error)}") from None
    if is_sharded and not torch.allclose(whole, _after_two_steps(config, toy.chunk(2, dim=1)), atol=1e-6):
        raise UserError(
            f"optimizer._target_: {config.target} updates an element from others of its weight, as through a shared "
            "scale, so sharding would change the result. Use distributed.strategy=ddp with tp_size=1 and ep_size=1, or "
            "an element-wise optimizer such as AdamW."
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
    """`rate` is that of the weights outside `param_groups`."""
    for group in optimizer.param_groups:
        group["lr"] = rate * _own(group).rate_factor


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


def toy_optimizer(config: OptimizerConfig, shape: Sequence[int], device: torch.device | None = None) -> Optimizer:
    """Of one weight that has a gradient, so that a step shows what state it keeps."""
    weight = torch.nn.Parameter(torch.ones(shape, device=device))
    weight.grad = torch.ones_like(weight)
    return build_optimizer(config, [weight])
