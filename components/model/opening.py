"""From a name to a model's folder, config and tokenizer, with each failure blamed on the key that gave the name."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from transformers import (
    AutoConfig,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)

from meshtune.components.config.schema import ModelConfig
from meshtune.components.config.targets import check_model_keys
from meshtune.components.errors import UserError, first_line, is_missing_path
from meshtune.components.model.adapter import Adapter
from meshtune.components.model.hub import ADAPTER_CONFIG, Home
from meshtune.components.run.folder import RunFolder, is_checkpoint

_RENAMED = {
    "rope_scaling": "rope_parameters",
    "rope_theta": "rope_parameters.rope_theta",
    "partial_rotary_factor": "rope_parameters.partial_rotary_factor",
    "torch_dtype": "dtype",
}


def find_home(name: str, revision: str | None, subfolder: str | None = None) -> Home:
    """A run's folder stands for its `final/`."""
    folder = Path(name)
    names = "config.json", ADAPTER_CONFIG
    if not subfolder and folder.is_dir() and not any((folder / file).exists() for file in names):
        run = RunFolder(folder)
        if run.final.is_dir():
            return Home.fetch(str(run.final))
        if run.has_started:
            raise OSError("this run has no final/ yet. Finish it, or `meshtune export` its checkpoint.")
        if is_checkpoint(folder) and not _has_tokenizer_files(folder):  # Other tools write manifests too.
            raise OSError("it is a checkpoint. `meshtune export` it and name that, or use checkpoint.restore_from.")
    return Home.fetch(name, revision, subfolder or "")


def base_of(adapter: Adapter, moved_to: str | None, commits: Mapping[str, str], key: str) -> Home:
    fix = f"Name it in model.base_model or, for a reference or teacher, in the adapter's {ADAPTER_CONFIG}."
    if (name := moved_to or expanded(adapter.base_model)) is None:
        raise UserError(f"{key}: {adapter} names no base model. {fix} For random weights, `meshtune export --merge`.")
    try:
        with blaming("model.base_model" if moved_to else f"{key}: {adapter} needs its base model", name):
            home = find_home(name, commits.get(name, adapter.revision if name == adapter.base_model else None))
            if home.holds_an_adapter():
                raise OSError("it is an adapter too.")
            if not (home.folder / "config.json").is_file():
                raise OSError("it has no config.json.")
    except UserError as error:
        raise UserError(str(error) if moved_to else f"{error} {fix}") from None
    return home


def expanded(name: object) -> str | None:
    return os.path.expanduser(name) if isinstance(name, str) else None  # noqa: PTH111 (Path's would raise)


@contextmanager
def blaming(key: str, name: str | None) -> Iterator[None]:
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
        reason = "no such folder." if is_missing_path(name) else first_line(error)
        raise UserError(f"{key}: cannot load '{name}': {reason}") from None


def written_settings(section: ModelConfig, home: Home | None) -> dict[str, Any]:
    written: Any = section.config if home is None else PreTrainedConfig.get_config_dict(home.folder)[0]
    return {key: value for key, value in written.items() if not key.startswith("_")}


def load_config(section: ModelConfig, home: Home | None, written: dict[str, Any]) -> PreTrainedConfig:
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


def find_tokenizer(section: ModelConfig, homes: list[Home], commits: Mapping[str, str]) -> Home | None:
    if (name := expanded(section.tokenizer)) is None:
        return first_with_a_tokenizer(homes)
    with blaming("model.tokenizer", name):
        return find_home(name, next((home.commit for home in homes if home.name == name), commits.get(name)))


def first_with_a_tokenizer(homes: Iterable[Home | None]) -> Home | None:
    return next((home for home in homes if home and _has_tokenizer_files(home.folder)), None)


def own_tokenizer(homes: Iterable[Home | None], trust_remote_code: bool) -> PreTrainedTokenizerBase | None:
    home = first_with_a_tokenizer(homes)
    with suppress(UserError):  # model.tokenizer may be there because that one does not load.
        return home and load_tokenizer(home, trust_remote_code)
    return None


def load_tokenizer(home: Home, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    with blaming("model.tokenizer", home.name):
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
