"""The config of a narrow model that has all the layers, and all the kinds of layer, of a wide one."""

import math
import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

from transformers import PreTrainedConfig

from meshtune.components.model.settings import layer_overrides, setting, settings, without_dropout

_WIDTHS = re.compile(
    r"intermediate_size|ffn_dim|ffn_hidden_size|[nd]_inner|^(d_?|dim_)ff$|feed_forward_size|lora_rank|lowrank"
    r"|d_state|state_size"
)
# Counts of tokens, beyond which a model behaves differently.
_REACHES = re.compile(r"window(_size|_len)?$|chunk_size$|index_topk$|indexer_budget|floor_scale|n_floor$|rel_extent")
_HEAD_SIZES = re.compile(r"head_(dim|size)$|^(d|dim)_head$|kv_channels|rotary_dim")
_TIED_TO_HIDDEN_SIZE = re.compile(r"(hidden|embedding)_size|embed.*_dim|width$")
_TOWERS_OUTPUT = re.compile(r"^(out|text|llm)_hidden_size$|^(projection|output)_(dim|size)$")
_STATE_SPACE_HEADS = re.compile(r"mamba.*heads$|^num_heads$")
_STATE_SPACE_HEAD_SIZE = re.compile(r"mamba.*head(_?dim)?$|^head_dim$")
_STATE_SPACE_GROUPS = re.compile(r"n_?groups$")


class Level(Enum):
    """How much shrinks beside the MLPs, from the most to the least. A model gets the first that it runs with."""

    HEAD_SIZE = auto()
    HEAD_COUNT = auto()
    HIDDEN_SIZE = auto()
    NOTHING = auto()


def narrowed(config: PreTrainedConfig, level: Level, divisor: int) -> PreTrainedConfig:
    """Its widths and head counts are multiples of `divisor`."""
    config = without_dropout(config)
    text = config.get_text_config()
    owners = {id(owner): owner for owner, _, _ in settings(config)}.values()
    # Noted first, because narrowing a tower changes them too.
    outputs = [(owner, name, text, 1) for owner in owners if owner is not text for name in _outputs(owner, text)]
    inputs = [] if config is text else list(_projectors_widths(config, text))
    for owner in owners:
        if overrides := layer_overrides(owner):
            owner.per_layer_config = None  # Until then, what the layers differ in cannot be read.
        before = dict(vars(owner))
        for name, value in before.items():
            is_in_pixels = owner is not text and name == "window_size"
            if not is_in_pixels and (short := _shortened(name, value, divisor)) is not value:
                setattr(owner, name, short)
        if level is not Level.NOTHING:
            _narrow(owner, level, divisor)
            if owner is not text:
                _keep_merged_widths(owner, before)
        if overrides:
            owner.per_layer_config = {
                index: {name: _in_proportion(value, before[name], vars(owner)[name]) for name, value in values.items()}
                for index, values in overrides.items()
            }
    for owner, name, followed, factor in (*inputs, *outputs):
        setattr(owner, name, factor * followed.hidden_size)
    return config


def _projectors_widths(
    config: PreTrainedConfig, text: PreTrainedConfig
) -> Iterator[tuple[PreTrainedConfig, str, PreTrainedConfig, int]]:
    """Those that hold a few of the tower's or the decoder's vectors side by side, with whose and how many."""
    parts = [(part, setting(part, "hidden_size")) for part in (setting(config, "vision_config"), text) if part]
    for name, value in vars(config).items():
        if name.endswith("_hidden_size") and _is_count(value):
            fitting = [(value // width, part) for part, width in parts if _is_count(width) and value % width == 0]
            if fitting:
                factor, part = min(fitting, key=lambda pair: pair[0])
                yield config, name, part, factor


def _outputs(tower: PreTrainedConfig, text: PreTrainedConfig) -> list[str]:
    """The settings of a tower or a projector that have to equal the decoder's width."""
    width, own = setting(text, "hidden_size"), vars(tower)
    names = [name for name, value in own.items() if _TOWERS_OUTPUT.search(name) and width and value == width]
    # A tower that calls its own width `embed_dim` means its output by `hidden_size`.
    return names + ["hidden_size"] * (_has_embed_dim(tower) and own["hidden_size"] == width)


def _has_embed_dim(tower: PreTrainedConfig) -> bool:
    return {"embed_dim", "hidden_size", "patch_size"} <= vars(tower).keys()


def _keep_merged_widths(tower: PreTrainedConfig, before: dict[str, Any]) -> None:
    """A projector may take the patches that it merges side by side, and say so only by one of the tower's widths."""
    if ratio := before.get("pixel_shuffle_ratio"):
        tower.intermediate_size = round(tower.hidden_size / ratio**2)


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _shortened(name: str, value: Any, divisor: int) -> Any:
    if isinstance(value, list) and _WIDTHS.search(name):
        return [_shortened(name, of_layer, divisor) for of_layer in value]
    if _is_count(value) and _WIDTHS.search(name):
        return math.lcm(32, divisor)
    if _is_count(value) and name.startswith("hidden_size_per_layer"):
        return math.lcm(4, divisor)  # Every layer has an embedding this wide.
    if _is_count(value) and _REACHES.search(name):
        return min(value, 4)  # Short enough for the samples to reach past.
    if value and "softcap" in name:
        return 0.5  # Low enough to bite.
    return value


def _in_proportion(value: Any, old: Any, new: Any) -> Any:
    """An even size that is to `new` as `value` is to `old`. Sizes that differ go on differing, and hide no fault."""
    if value == old:
        return new
    if old == new or not all(map(_is_count, (value, old, new))):
        return value
    return 2 * math.ceil(value * new / old / 2)


def _narrow(config: PreTrainedConfig, level: Level, divisor: int) -> None:
    hidden_size, before = setting(config, "hidden_size"), dict(vars(config))
    if not _is_count(hidden_size):
        return
    has_embed_dim = _has_embed_dim(config)
    if level is Level.HIDDEN_SIZE or not _is_count(setting(config, "num_attention_heads")):
        config.hidden_size = min(hidden_size, math.lcm(64, divisor))
    else:
        _narrow_attention(config, level, divisor)
    if has_embed_dim:
        config.embed_dim = config.hidden_size
    for name, value in before.items():
        is_unchanged = vars(config)[name] is value and not _WIDTHS.search(name)
        if is_unchanged and _TIED_TO_HIDDEN_SIZE.search(name) and value in (hidden_size, 2 * hidden_size):
            setattr(config, name, value // hidden_size * config.hidden_size)
    if _is_count(expansion := before.get("mamba_expand") or before.get("expand")):
        _narrow_state_space(config, expansion * config.hidden_size, divisor)


def _narrow_attention(config: PreTrainedConfig, level: Level, divisor: int) -> None:
    heads, fewest = config.num_attention_heads, max(2, divisor)
    head_size = setting(config, "head_dim") or config.hidden_size // heads
    new_head_size = math.lcm(16, divisor) if level is Level.HEAD_SIZE else head_size
    key_heads = setting(config, "num_key_value_heads") or heads
    before = dict(vars(config))
    for name, value in before.items():
        if _HEAD_SIZES.search(name):
            setattr(config, name, _in_proportion(value, head_size, new_head_size))
        elif _is_count(value) and name in ("linear_num_heads", "linear_num_key_heads"):
            setattr(config, name, fewest)
        elif _is_count(value) and name.startswith("index") and name.endswith("_heads"):
            setattr(config, name, min(value, 2 * fewest))
        elif _is_count(value) and name == "linear_num_value_heads":
            setattr(config, name, fewest * min(2, value // before["linear_num_key_heads"]))
    ropes = before.get("rope_parameters") or {}
    for rope in (ropes, *(value for value in ropes.values() if isinstance(value, dict))):
        if sections := rope.get("mrope_section"):
            rope["mrope_section"] = _sections(sections, sum(sections) * new_head_size // head_size)
    config.num_attention_heads = fewest * min(2, heads // key_heads)
    config.hidden_size = config.num_attention_heads * new_head_size
    if before.get("num_key_value_heads") and key_heads > 1:
        config.num_key_value_heads = fewest
    if before.get("num_kv_heads") == heads:
        config.num_kv_heads = config.num_attention_heads


def _sections(sections: list[int], total: int) -> list[int]:
    """M-RoPE's shares of a head's rotary pairs. Equal ones stay equal, as far as the total allows."""
    shares = [max(1, round(size * total / sum(sections))) for size in sections]
    odd_one = min(range(len(sections)), key=lambda axis: sections.count(sections[axis]))
    shares[odd_one] += total - sum(shares)
    return shares


def _narrow_state_space(config: PreTrainedConfig, inner_size: int, divisor: int) -> None:
    """A Mamba-2 layer's heads have to fill its inner size exactly."""
    groups = max(2, divisor)
    counts = {name: value for name, value in vars(config).items() if _is_count(value)}
    has_own_names = any(name.startswith("mamba") for name in counts)
    for name, value in counts.items():
        if _STATE_SPACE_GROUPS.search(name):
            setattr(config, name, min(value, groups))
        elif has_own_names and "mamba" not in name:
            continue
        elif _STATE_SPACE_HEADS.search(name):
            setattr(config, name, 2 * groups)
        elif _STATE_SPACE_HEAD_SIZE.search(name):
            setattr(config, name, inner_size // (2 * groups))
        elif name == "mamba_d_ssm":
            setattr(config, name, inner_size)
