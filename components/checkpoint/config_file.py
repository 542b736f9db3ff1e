"""An export's `config.json`: the source's file, with the run's changes in that file's own spelling.

`save_pretrained` would respell all of it, and transformers 4 takes a setting that it does not find for its default.
"""

import copy
import logging
from typing import Any

from transformers import PreTrainedConfig

logger = logging.getLogger(__name__)

Settings = dict[str, Any]

# Where transformers 4 has what is now in `rope_parameters`. The first is the usual name.
_ROPE_NAMES = {
    "rope_theta": ("rope_theta", "rotary_emb_base"),
    "partial_rotary_factor": ("partial_rotary_factor", "rotary_pct"),
}


def updated_settings(written: Settings, config: PreTrainedConfig) -> Settings | None:
    """`written`, changed as little as it takes to load as `config`. None if that cannot be done."""

    def loaded(settings: Settings) -> Settings:
        return _values(type(config).from_dict(copy.deepcopy(settings)))

    wanted = _values(config)
    settings = _with_changes(written, loaded(written), wanted)
    if loaded(settings) == wanted:
        return settings
    logger.warning("config.json is written anew to hold the run's settings, so transformers 4 may misread it.")
    return None


def _values(config: PreTrainedConfig) -> Settings:
    return {key: value for key, value in config.to_dict().items() if key != "_name_or_path"}


def _with_changes(written: Settings, before: Settings, after: Settings) -> Settings:
    settings = dict(written)
    for key, value in after.items():
        if value == before.get(key):
            continue
        if key == "rope_parameters" and key not in written and value and before.get(key):
            settings |= _old_rope(written, before[key], value)
        elif key == "dtype":
            settings |= _under_names(written, ("dtype", "torch_dtype"), value)
        elif isinstance(value, dict) and "model_type" in value and isinstance(written.get(key), dict):
            settings[key] = _with_changes(written[key], before[key], value)
        else:
            settings[key] = value
    return settings


def _old_rope(written: Settings, before: Settings, after: Settings) -> Settings:
    changes = {}
    if "full_attention" in after:
        local_before, local_after = (rope.get("sliding_attention") or {} for rope in (before, after))
        if local_before.get("rope_theta") != local_after.get("rope_theta"):
            changes["rope_local_base_freq"] = local_after.get("rope_theta")
        before, after = before.get("full_attention", {}), after["full_attention"]
    for key, names in _ROPE_NAMES.items():
        if after.get(key) != before.get(key):
            changes |= _under_names(written, names, after.get(key))
    old, new = ({key: value for key, value in rope.items() if key not in _ROPE_NAMES} for rope in (before, after))
    if new != old:
        changes["rope_scaling"] = None if new == {"rope_type": "default"} else new
    return changes


def _under_names(written: Settings, names: tuple[str, ...], value: Any) -> Settings:
    return dict.fromkeys([name for name in names if name in written] or names[:1], value)
