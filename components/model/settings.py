"""Reading and changing a model's config by the kind of setting, since each model spells them its own way."""

import copy
import re
from collections.abc import Iterator, Mapping
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

from meshtune.components.errors import UserError

_RANDOMNESS = re.compile(r"dropout|pdrop|layerdrop|drop_path|jitter|noise")


def settings(config: PreTrainedConfig) -> Iterator[tuple[PreTrainedConfig, str, Any]]:
    """(owner, name, value) for the config and those nested in it."""
    for name, value in list(vars(config).items()):
        if isinstance(value, PreTrainedConfig):
            yield from settings(value)
        else:
            yield config, name, value


def setting(config: PreTrainedConfig, name: str) -> Any:
    """None if the model has no such setting, or one for each layer."""
    try:
        return getattr(config, name, None)
    except RuntimeError:
        return None


def _random_settings(config: PreTrainedConfig) -> list[tuple[PreTrainedConfig, str, float]]:
    return [
        (owner, name, value)
        for owner, name, value in settings(config)
        if _RANDOMNESS.search(name)
        and isinstance(value, float)
        and value > 0
        # These belong to classification heads, which a language model does not have.
        and not name.startswith(("summary", "classifier"))
    ]


def without_randomness(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `model.overrides` that a model's readers need too. Randomness matters only in training."""
    return {key: value for key, value in overrides.items() if not _RANDOMNESS.search(key)}


def dropout_settings(config: PreTrainedConfig) -> list[str]:
    return [f"{name}={value}" for _, name, value in _random_settings(config.get_text_config())]


def attention_dropout(config: PreTrainedConfig) -> str | None:
    return next((found for found in dropout_settings(config) if re.search("attention|attn", found)), None)


def without_dropout(config: PreTrainedConfig) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    for owner, name, _ in _random_settings(config):
        setattr(owner, name, 0.0)
    return config


def with_tie(config: PreTrainedConfig, is_tied: bool) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = is_tied
    return config


def with_depth(config: PreTrainedConfig, depth: int) -> PreTrainedConfig:
    """The config of the model's first `depth` layers."""
    config = copy.deepcopy(config)
    text_config = config.get_text_config()
    full_depth = text_config.num_hidden_layers
    for owner, name, value in settings(text_config):
        if isinstance(value, list | tuple) and len(value) == full_depth and not name.endswith("token_id"):
            setattr(owner, name, value[:depth])
    if shared := setting(text_config, "num_kv_shared_layers"):  # These are the last layers.
        text_config.num_kv_shared_layers = max(0, shared - max(0, full_depth - depth))
    if overrides := layer_overrides(text_config):
        text_config.per_layer_config = {index: values for index, values in overrides.items() if index < depth}
    text_config.num_hidden_layers = min(depth, full_depth)
    return config


def layer_overrides(config: PreTrainedConfig) -> dict[int, dict[str, Any]]:
    """The settings that single layers have of their own, by the layer's index."""
    if not getattr(config, "is_heterogeneous", False):
        return {}
    return {int(index): values for index, values in config.to_dict()["per_layer_config"].items()}


def has_rope(config: PreTrainedConfig) -> bool:
    return bool(setting(config.get_text_config(), "rope_parameters"))


def rope_depends_on_length(config: PreTrainedConfig, longest: int) -> bool:
    """Whether a sample of `longest` tokens would change the rotary frequencies of those that run with it."""
    text_config = config.get_text_config()
    parameters = setting(text_config, "rope_parameters") or {}
    ropes = [value for value in parameters.values() if isinstance(value, dict)] or [parameters]
    if any("dynamic" in rope.get("rope_type", "") for rope in ropes) and longest > text_config.max_position_embeddings:
        # transformers keeps the stretched frequencies for later samples, so not even one at a time is exact.
        raise UserError(
            f"The model's dynamic RoPE changes with the order of samples over {text_config.max_position_embeddings}"
            f" tokens, and one has {longest}. {_length_advice(text_config.max_position_embeddings)}"
        )
    switching = [rope for rope in ropes if rope.get("rope_type") == "longrope" or "long_mscale" in rope]
    return any(longest > rope.get("original_max_position_embeddings", longest) for rope in switching)


def position_table_size(config: PreTrainedConfig) -> int | None:
    """None for a model that has no such table, and so takes any length."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    return limit if limit and limit > 0 and not has_rope(config) else None


def check_positions_fit(config: PreTrainedConfig, longest: int) -> None:
    if (limit := position_table_size(config)) and limit < longest:
        raise UserError(
            f"The model has {limit} positions, but the longest sample has {longest} tokens. {_length_advice(limit)}"
        )


def _length_advice(limit: int) -> str:
    return f"Set dataset.max_length={limit}, and the same for any validation_dataset."


def eos_ids(generation: GenerationConfig) -> list[int]:
    """transformers stores none, one or several."""
    known: Any = generation.eos_token_id
    return [] if known is None else [known] if isinstance(known, int) else list(known)
