"""What the `model` section names: its config and tokenizer, without its weights."""

import copy
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from omegaconf import OmegaConf
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)

from meshtune.components.config.schema import ModelConfig
from meshtune.components.config.targets import check_model_keys
from meshtune.components.errors import UserError, first_line
from meshtune.components.model.hub import Home

logger = logging.getLogger(__name__)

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
    """The folder of the weights; None for random ones. A hub model's arrive there with `weight_files`."""
    trust_remote_code: bool = False
    definition: dict[str, Any] = field(default_factory=dict)
    """The settings as they are written down, which no upgrade of transformers changes."""
    home: Home | None = None
    """Where the config is from, unless the `model` section spells it out."""
    tokenizer_home: Home | None = None
    opened_config: PreTrainedConfig | None = None
    """`config`, before any caller cut the model down."""
    has_scalar_head: bool = False

    @classmethod
    def open(cls, section: ModelConfig, commits: Mapping[str, str] | None = None) -> Self:
        """`commits` holds hub ids to those commits, wherever their branches have moved since."""
        transformers.logging.disable_progress_bar()
        commits, has_weights = commits or {}, section.pretrained_model_name_or_path is not None
        name = _expand(section.pretrained_model_name_or_path if has_weights else section.config)
        key = "model.pretrained_model_name_or_path" if has_weights else "model.config"
        with _blaming(key, name):
            home = None
            if name is not None:
                home = Home.fetch(name, commits.get(name, section.revision), section.subfolder or "")
                _check_is_a_model(key, home.folder)
            written = _written_settings(section, home)
            config = _load_config(section, home, written)
        if section.revision and not (home and home.commit):
            logger.warning("model.revision has no effect, because the model is not from the hub.")
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not section.trust_remote_code:
            raise UserError(f"{key}: '{config.model_type}' is not a causal language model.")
        if any(getattr(part, "quantization_config", None) for part in (config, config.get_text_config())):
            raise UserError(f"{key}: '{name}' is quantized, and cannot be trained. Use the unquantized model.")
        tokenizer_home = _tokenizer_home(section, home, commits)
        return cls(
            config=config,
            tokenizer=tokenizer_home and _load_tokenizer(tokenizer_home, section.trust_remote_code),
            weights=str(home.folder) if home and has_weights else None,
            trust_remote_code=section.trust_remote_code,
            definition=written | section.overrides,
            home=home,
            tokenizer_home=tokenizer_home,
            opened_config=config,
        )

    def as_reward_model(self, dtype: torch.dtype) -> Self:
        """With a scalar head in the place of the vocabulary's, and stored with no less precision than `dtype`."""
        if type(self.config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING and not self._own_classifier:
            raise UserError(
                f"method.name: reward needs a model that AutoModelForSequenceClassification loads, and transformers "
                f"has no such class for '{self.config.model_type}'. Choose another model."
            )
        config, opened = copy.deepcopy((self.config, self.opened_config))  # Still one object, if they were.
        for one in filter(None, (config, opened)):
            one.num_labels, one.dtype = 1, torch.promote_types(self.dtype, dtype)
        return replace(self, config=config, opened_config=opened, has_scalar_head=True)

    @property
    def _own_classifier(self) -> bool:
        return self.trust_remote_code and "AutoModelForSequenceClassification" in getattr(self.config, "auto_map", ())

    @property
    def auto_class(self) -> Any:
        return AutoModelForSequenceClassification if self.has_scalar_head else AutoModelForCausalLM

    def weight_files(self) -> list[Path]:
        """The first call downloads them."""
        return self.home.weight_files() if self.home and self.weights else []

    @property
    def name(self) -> str | None:
        return self.home.name if self.home else None

    @property
    def commits(self) -> dict[str, str]:
        return {home.name: home.commit for home in (self.tokenizer_home, self.home) if home and home.commit}

    @property
    def vocabulary(self) -> dict[str, int]:
        """The tokenizer's, which may have fewer tokens than the model has rows."""
        return self.tokenizer.get_vocab() if self.tokenizer else {}

    @property
    def vocab_size(self) -> int:
        return self.config.get_text_config().vocab_size

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the model is stored in, and that it is exported in."""
        return self.config.dtype or torch.float32

    @property
    def base_model(self) -> str | None:
        """The hub id or absolute path of the weights."""
        if not (self.home and self.weights):
            return None
        return self.home.name if self.home.commit else str(Path(self.home.name).resolve())

    def generation_config(self) -> GenerationConfig:
        try:
            return GenerationConfig.from_pretrained(self.weights) if self.weights else self._implied_generation_config()
        except OSError:  # The file is optional.
            return self._implied_generation_config()

    def _implied_generation_config(self) -> GenerationConfig:
        return GenerationConfig.from_model_config(self.config)


def _check_is_a_model(key: str, folder: Path) -> None:
    """A run's results are what a next stage starts from, so these mistakes are common."""
    if (folder / "config.json").exists():
        return
    if (folder / "adapter_config.json").exists():
        raise UserError(f"{key}: {folder} is a LoRA adapter. Make a model of its run with `meshtune export --merge`.")
    if (folder / "final").is_dir():
        raise UserError(f"{key}: {folder} is a run's folder. Name the model in it, {folder / 'final'}.")


def _expand(name: object) -> str | None:
    return os.path.expanduser(name) if isinstance(name, str) else None  # noqa: PTH111 (Path's would raise)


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
        is_missing_path = name.startswith((".", "/", "~")) and not os.path.lexists(name)
        reason = "no such folder." if is_missing_path else first_line(error)
        raise UserError(f"{key}: cannot load '{name}': {reason}") from None


def _written_settings(section: ModelConfig, home: Home | None) -> dict[str, Any]:
    written: Any = section.config if home is None else PreTrainedConfig.get_config_dict(home.folder)[0]
    return {key: value for key, value in written.items() if not key.startswith("_")}


def _load_config(section: ModelConfig, home: Home | None, written: dict[str, Any]) -> PreTrainedConfig:
    if home is None:
        config = AutoConfig.for_model(**copy.deepcopy(written))
    else:
        config = AutoConfig.from_pretrained(str(home.folder), trust_remote_code=section.trust_remote_code)
    if not section.overrides:
        return config
    # Built anew from what was written, so that the values which the class derives from these are right too.
    settings = _overridden(config, copy.deepcopy(written), section.overrides, "model.overrides")
    return type(config).from_dict(settings, name_or_path=config.name_or_path)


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


def _tokenizer_home(section: ModelConfig, home: Home | None, commits: Mapping[str, str]) -> Home | None:
    if (name := _expand(section.tokenizer)) is None:
        return home if home and _has_tokenizer_files(home.folder) else None
    with _blaming("model.tokenizer", name):
        return Home.fetch(name, home.commit if home and home.name == name else commits.get(name))


def _load_tokenizer(home: Home, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    with _blaming("model.tokenizer", home.name):
        config = None
        if home.commit:
            config = PreTrainedConfig()
            with suppress(OSError, ValueError):
                config = AutoConfig.from_pretrained(home.folder, trust_remote_code=trust_remote_code)
            config.name_or_path = home.name  # transformers corrects the tokenizer's class for some hub ids.
        return AutoTokenizer.from_pretrained(str(home.folder), config=config, trust_remote_code=trust_remote_code)


def _has_tokenizer_files(folder: Path) -> bool:
    # Without them, AutoTokenizer builds an empty tokenizer of the model's type instead of failing.
    return any(any(folder.glob(pattern)) for pattern in ("tokenizer*", "vocab*", "*.model", "tekken.json"))
