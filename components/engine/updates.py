"""Which weights a run trains, and with what settings. It is decided on the whole model, so every rank agrees."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import nn
from torch.optim import Optimizer

from meshtune.components.config.schema import Config, OptimizerConfig, ParamGroupConfig, PeftConfig
from meshtune.components.errors import UserError
from meshtune.components.model.build import build_empty
from meshtune.components.model.selection import hidden_matrices, matching, such_as
from meshtune.components.model.source import ModelSource
from meshtune.components.optim.muon import Matrices
from meshtune.components.optim.optimizer import build_optimizer, is_muon
from meshtune.components.parallel.sharder import Sharder
from meshtune.components.parallel.whole_matrices import WholeMatrices

logger = logging.getLogger(__name__)


class UpdateSettings(NamedTuple):
    optimizer: OptimizerConfig
    param_groups: tuple[ParamGroupConfig, ...]
    freeze: tuple[str, ...]
    router_bias_rate: float

    @classmethod
    def of(cls, config: Config) -> "UpdateSettings":
        return cls(config.optimizer, config.param_groups, config.model.freeze or (), config.model.router_bias_rate)


@dataclass(frozen=True)
class Updates:
    config: OptimizerConfig
    frozen: set[str]
    """The weights that would be trained but for `model.freeze`."""
    groups: dict[str, ParamGroupConfig]
    """Of the weights that are in one."""
    matrices: list[str]
    """Those that Muon updates."""

    @classmethod
    def choose(cls, settings: UpdateSettings, model: nn.Module, source: ModelSource, peft: PeftConfig | None) -> Self:
        """Freezes weights of `model`, and says what it has chosen."""
        whole = _uncut(model, source, peft) if settings.freeze or settings.param_groups else model
        frozen = _freeze(whole, settings.freeze)
        for name, weight in model.named_parameters():
            weight.requires_grad_(weight.requires_grad and name not in frozen)
        if frozen and not _trained(model):
            fix = " in the layers that are checked. Raise --layers" if _trained(whole) else ". Narrow its patterns"
            raise UserError(f"model.freeze: it leaves no weight to train{fix}.")
        groups, matrices = _group(whole, settings), []
        if is_muon(settings.optimizer):
            matrices = hidden_matrices(model)
            others = _size(model, set(_trained(model)) - set(matrices))
            logger.info("Muon updates the hidden matrices: %s. AdamW updates %s.", _size(model, matrices), others)
        return cls(settings.optimizer, frozen, groups, matrices)

    def optimizer(self, sharder: Sharder) -> Optimizer:
        """For this rank's parts. A collective."""
        parts, matrices = sharder.trainable, None
        if is_muon(self.config):
            own = [name for name in self.matrices if name in parts]
            matrices = Matrices([parts[name] for name in own], WholeMatrices(sharder, own).transform_gradients)
        # A pipeline stage may have nothing to train, and an optimizer refuses an empty list.
        stand_in = nn.Parameter(torch.zeros(1, 1, device=sharder.mesh.device))
        groups = {parts[name]: group for name, group in self.groups.items() if name in parts}
        return build_optimizer(self.config, list(parts.values()) or [stand_in], groups, matrices)


def _uncut(model: nn.Module, source: ModelSource, peft: PeftConfig | None) -> nn.Module:
    """`verify` may check only the first layers, and a pattern may be for later ones."""
    if source.uncut() is source:
        return model
    whole = build_empty(source.uncut(), peft)
    kept = dict(model.named_parameters())
    for name, weight in whole.named_parameters():
        weight.requires_grad_(kept.get(name, weight).requires_grad)
    return whole


def _freeze(model: nn.Module, patterns: tuple[str, ...]) -> set[str]:
    frozen, trained = set(), set(_trained(model))
    for index, pattern in enumerate(patterns):
        names = trained.intersection(matching(model, pattern, f"model.freeze.{index}"))
        logger.info("model.freeze.%d, '%s', freezes %s.", index, pattern, _size(model, names))
        frozen |= names
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    return frozen


def _group(model: nn.Module, settings: UpdateSettings) -> dict[str, ParamGroupConfig]:
    groups: dict[str, ParamGroupConfig] = {}
    trained = set(_trained(model))
    for index, group in enumerate(settings.param_groups):
        key = f"param_groups.{index}.match"
        if not (matched := trained.intersection(matching(model, group.match, key))):
            raise UserError(
                f"{key}: '{group.match}' matches only weights that are not trained. Remove the group, or match some "
                f"that are. {such_as(_trained(model))}"
            )
        if not (names := matched - groups.keys()):
            logger.warning("%s: '%s' has no effect, because earlier groups take all that it matches.", key, group.match)
        groups |= dict.fromkeys(names, group)
        used = _described(settings.optimizer.with_group(group))
        logger.info("param_groups.%d, '%s', has %s, with %s.", index, group.match, _size(model, names), used)
    if groups:
        others = _size(model, trained - groups.keys())
        logger.info("The default group has %s, with %s.", others, _described(settings.optimizer))
    return groups


def _trained(model: nn.Module) -> list[str]:
    return [name for name, weight in model.named_parameters() if weight.requires_grad]


def _size(model: nn.Module, names: Collection[str]) -> str:
    count = sum(model.get_parameter(name).numel() for name in names)
    return f"{len(names):,} weight{'s' * (len(names) != 1)} of {count:,} parameters"


def _described(config: OptimizerConfig) -> str:
    settings = config.model_dump(exclude={"target"}, exclude_none=True)
    return ", ".join(f"{key}={value}" for key, value in settings.items())
