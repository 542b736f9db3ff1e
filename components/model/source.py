"""What the `model` section names: its config and tokenizer, without its weights."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from omegaconf import OmegaConf
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from meshtune.components.config.schema import ModelConfig
from meshtune.components.config.targets import check_model_keys
from meshtune.components.errors import UserError, first_line

_RENAMED = {
    "rope_scaling": "rope_parameters",
    "rope_theta": "rope_parameters.rope_theta",
    "partial_rotary_factor": "rope_parameters.partial_rotary_factor",
    "torch_dtype": "dtype",
}


@dataclass(frozen=True)
class ModelSource:
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase | None
    weights: str | None
    """The hub id or folder that holds the weights; None for random ones."""
    trust_remote_code: bool = False
    definition: dict[str, Any] = field(default_factory=dict)
    """The settings as they are written down, which no upgrade of transformers changes."""

    @classmethod
    def open(cls, section: ModelConfig) -> Self:
        transformers.logging.disable_progress_bar()
        weights = _expand(section.pretrained_model_name_or_path)
        home = weights or (_expand(section.config) if isinstance(section.config, str) else None)
        key = "model.pretrained_model_name_or_path" if weights else "model.config"
        with _blaming(key, home):
            written = _written_settings(section, home)
            config = _load_config(section, home, written)
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not section.trust_remote_code:
            raise UserError(f"{key}: '{config.model_type}' is not a causal language model.")
        if getattr(config, "quantization_config", None):
            raise UserError(f"{key}: '{home}' is quantized, and cannot be trained. Use the unquantized model.")
        return cls(
            config, _load_tokenizer(section, home), weights, section.trust_remote_code, written | section.overrides
        )

    @property
    def vocab_size(self) -> int:
        return self.config.get_text_config().vocab_size

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the model is stored in, and that it is exported in."""
        return self.config.dtype or torch.float32

    @property
    def base_model(self) -> str | None:
        """`weights`, in a form that holds in any working directory."""
        return str(Path(self.weights).resolve()) if self.weights and Path(self.weights).exists() else self.weights

    def generation_config(self) -> GenerationConfig:
        try:
            return GenerationConfig.from_pretrained(self.weights) if self.weights else self._implied_generation_config()
        except OSError:  # The file is optional.
            return self._implied_generation_config()

    def _implied_generation_config(self) -> GenerationConfig:
        return GenerationConfig.from_model_config(self.config)


def _expand(name: str | None) -> str | None:
    return str(Path(name).expanduser()) if name and name.startswith("~") else name


@contextmanager
def _blaming(key: str, name: str | None) -> Iterator[None]:
    """The hub client and the config classes raise many types, and here all of them mean a wrong value of `key`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if name is None:
            raise UserError(f"{key}: {' '.join(str(error).split())}") from None
        if "trust_remote_code" in str(error):
            raise UserError(f"{key}: '{name}' brings its own code. Set model.trust_remote_code to run it.") from None
        is_missing_path = name.startswith((".", "/")) and not Path(name).exists()
        reason = "no such folder." if is_missing_path else first_line(error)
        raise UserError(f"{key}: cannot load '{name}': {reason}") from None


def _written_settings(section: ModelConfig, home: str | None) -> dict[str, Any]:
    written: Any = section.config if home is None else PreTrainedConfig.get_config_dict(home)[0]
    return {key: value for key, value in written.items() if not key.startswith("_")}


def _load_config(section: ModelConfig, home: str | None, written: dict[str, Any]) -> PreTrainedConfig:
    if home is None:
        config = AutoConfig.for_model(**copy.deepcopy(written))
    else:
        config = AutoConfig.from_pretrained(home, trust_remote_code=section.trust_remote_code)
    if not section.overrides:
        return config
    # Built anew from what was written, so that the values which the class derives from these are right too.
    settings = _overridden(config, copy.deepcopy(written), section.overrides, "model.overrides")
    return type(config).from_dict(settings, name_or_path=home or "")


def _overridden(
    config: PreTrainedConfig, settings: dict[str, Any], overrides: dict[str, Any], key: str
) -> dict[str, Any]:
    check_model_keys(type(config), overrides, key, also=vars(config))
    for name, value in overrides.items():
        # transformers lets one spelling silently win over the other, so only today's is taken.
        if name in _RENAMED and hasattr(config, _RENAMED[name].partition(".")[0]):
            raise UserError(f"{key}.{name}: transformers has renamed this setting. Use {key}.{_RENAMED[name]}.")
        name = config.attribute_map.get(name, name)
        current = getattr(config, name, None)
        if isinstance(value, dict) and isinstance(current, PreTrainedConfig):
            value = _overridden(current, settings.get(name) or current.to_dict(), value, f"{key}.{name}")
        elif isinstance(value, dict) and isinstance(current, dict):
            value = OmegaConf.to_container(OmegaConf.merge(current, value))
        outdated = [old for old, new in _RENAMED.items() if new.partition(".")[0] == name]
        settings = {other: setting for other, setting in settings.items() if other not in outdated} | {name: value}
    return settings


def _load_tokenizer(section: ModelConfig, home: str | None) -> PreTrainedTokenizerBase | None:
    name = _expand(section.tokenizer) or home
    if name is None:
        return None
    if section.tokenizer is None and Path(name).exists() and not _has_tokenizer_files(Path(name)):
        return None
    with _blaming("model.tokenizer", name):
        return AutoTokenizer.from_pretrained(name, trust_remote_code=section.trust_remote_code)


def _has_tokenizer_files(folder: Path) -> bool:
    # Without them, AutoTokenizer builds an empty tokenizer of the model's type instead of failing.
    return any(any(folder.glob(pattern)) for pattern in ("tokenizer*", "vocab*", "*.model", "tekken.json"))
