"""A tiny model of any type, saved as a user's would be."""

import copy
import re
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from meshtune.components.engine.miniature import perturb_weights
from meshtune.components.engine.narrowing import Level, narrowed
from meshtune.components.model.settings import layer_overrides, setting, settings
from tests.tiny_models import VOCAB_SIZE

_MOST_PARAMETERS = 20_000_000
_MOST_KINDS = 4
_DEPTHS = re.compile(r"^(num_hidden|num|n|(num_)?(en|de)coder)_layers?$|^depth$|^num_blocks$")
# Settings, by the kind of their name, and the most that they may be.
_CEILINGS = {
    r"^(moe_)?num_(local_)?experts$|n_routed_experts|zero_expert_num": 8,
    r"experts_per_tok|moe_top_?k|^moe_k$|top_k_experts|^n_group$|num_expert_group": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"vocab_size|_vocab$": VOCAB_SIZE,
}
_EXPERTS = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2, "first_k_dense_replace": 1}
INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
_SHARED_BLOCKS = {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
# What a published config would add, where a type's defaults describe no model or lack the layers that it exists for.
_MISSING_DEFAULTS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": _EXPERTS,
    "dory": {"num_hidden_layers": 4, "n_input_layers": 1, "n_output_layers": 1},
    "dots1": _EXPERTS,
    "flex_olmo": {"num_experts": 8},  # It has 7, which no number of ranks divides.
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 8, "moe_topk": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"num_hidden_layers": 3, "layer_types": ["sliding_attention", *["indexed_attention"] * 2]},
    "lfm2": {"num_hidden_layers": 2, "full_attn_idxs": [1]},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": INDEXER},
    "qwen4_exp_text": INDEXER,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "xmod": {"default_language": "en_XX"},
    "zamba": _SHARED_BLOCKS,
    "zamba2": _SHARED_BLOCKS,
}


def save_tiny_model(model_type: str, folder: Path) -> None:
    """Raises what stock transformers raises for the narrowest try, if it can train none of them."""
    given = copy.deepcopy(_MISSING_DEFAULTS.get(model_type, {}))
    config = AutoConfig.for_model(model_type, **given)
    for owner in {id(owner): owner for owner, _, _ in settings(config)}.values():
        if "num_hidden_layers" not in given:
            keep_few_layers(owner)
        lower_counts(owner)
    failures = []
    for level in Level:
        try:
            narrowed(config, level, divisor=2).save_pretrained(folder)
            return _save_weights(folder)
        except Exception as error:
            failures.append(error)
    raise failures[0]


def keep_few_layers(config: PreTrainedConfig) -> None:
    """The first layer of each kind, and at least two."""
    depth = setting(config, "num_hidden_layers") or 0
    lists = {
        name: value
        for name, value in vars(config).items()
        if isinstance(value, list | tuple) and len(value) == depth and not name.endswith("token_id")
    }
    kinds = [values for values in lists.values() if len(set(map(str, values))) <= _MOST_KINDS]
    layers = [str([values[index] for values in kinds]) for index in range(depth)]
    kept = sorted({layers.index(layer) for layer in layers})
    kept = kept if len(kept) > 1 else [0, 1]
    overrides = layer_overrides(config)
    for name, values in lists.items():
        setattr(
            config, name, [values[index] for index in kept if index < depth] if values in kinds else values[: len(kept)]
        )
    for name, value in list(vars(config).items()):
        if _DEPTHS.search(name) and type(value) is int:
            setattr(config, name, min(value, len(kept)))
    if overrides:
        config.per_layer_config = {new: overrides[old] for new, old in enumerate(kept) if old in overrides}
    if setting(config, "num_kv_shared_layers"):
        config.num_kv_shared_layers = 0


def lower_counts(config: PreTrainedConfig) -> None:
    for name, value in list(vars(config).items()):
        if name == "is_decoder":
            config.is_decoder = True  # An encoder would see the tokens that it is to predict.
        elif re.search(r"token_(id|index)$", name) and value is not None:
            setattr(config, name, value % VOCAB_SIZE if type(value) is int else [one % VOCAB_SIZE for one in value])
        elif type(value) is int:
            ceilings = [most for pattern, most in _CEILINGS.items() if re.search(pattern, name)]
            if ceilings:
                setattr(config, name, min(value, *ceilings))


def random_model(auto_class: Any, config: PreTrainedConfig, most_parameters: int) -> Any:
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    with torch.device("meta"):
        count = auto_class.from_config(config, **options).num_parameters()
    if count > most_parameters:
        raise ValueError(f"it has {count:,} parameters")
    torch.manual_seed(0)
    model = auto_class.from_config(config, **options).train()
    perturb_weights(model)
    return model


def _save_weights(folder: Path) -> None:
    """From the config as it reads back, and only if the stock model trains with it."""
    config = AutoConfig.from_pretrained(folder)
    model = random_model(AutoModelForCausalLM, config, _MOST_PARAMETERS)
    logits = model(input_ids=torch.arange(3, 26)[None], use_cache=False).logits
    if logits.shape[:2] != (1, 23) or not logits.isfinite().all():
        raise ValueError("it does not give finite logits for each token")
    logits.sum().backward()
    model.save_pretrained(folder)
    config.save_pretrained(folder)  # The model may have kept only the text's part of it.
