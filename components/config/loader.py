"""A YAML file and overrides to a `Config`, and back."""

import re
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, InterpolationResolutionError, OmegaConfBaseException

from meshtune.components.config.automodel import dialect
from meshtune.components.config.automodel.translate import translate
from meshtune.components.config.overrides import parse_value, split_overrides
from meshtune.components.config.schema import Config
from meshtune.components.config.targets import check_library_keys
from meshtune.components.config.validation import validate
from meshtune.components.errors import UserError, first_line, suggest

SHIPPED = Path(str(resources.files("meshtune.configs")))
_PRIMARY = "_meshtune_primary_"


def load_config(name: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Read a YAML file, or a config shipped under that name, and apply command-line overrides to it."""
    path = _find(Path(name).expanduser())
    default_output_dir = f"runs/{path.stem}"
    try:
        written = _read(path)
        is_automodel = dialect.is_automodel(written)
        pairs = split_overrides(overrides, allow_flags=is_automodel)
        groups = {key: value for key, value in pairs if _selects_group(key, value, path.parent)}
        keys = _compose(path, dialect.respell(written) if is_automodel else written, groups)
        for key, text in pairs:
            if key not in groups:
                _set(keys, key, parse_value(key, text))
        if not is_automodel:
            keys.setdefault("output_dir", default_output_dir)
        resolved: Any = OmegaConf.to_container(OmegaConf.create(keys), resolve=True, throw_on_missing=True)
    except (InterpolationResolutionError, GrammarParseError) as error:
        raise UserError(f"{error.full_key}: {first_line(error)}. For a literal ${{, write \\${{.") from None
    except OmegaConfBaseException as error:
        raise UserError(f"{path}: {error.full_key}: {first_line(error)}") from None
    if is_automodel:
        overridden = [key for key, _ in pairs]
        resolved = {"output_dir": default_output_dir} | translate(resolved, written, overridden, path.name)
    config = validate(resolved)
    check_library_keys(config)
    return config


def to_yaml(config: Config) -> str:
    """YAML that loads to the same config."""
    return OmegaConf.to_yaml(_escape_interpolations(config.model_dump(mode="json")))


def _find(path: Path) -> Path:
    for candidate in (path, SHIPPED / path, SHIPPED / f"{path}.yaml"):
        if candidate.is_file():
            return candidate
    shipped = ", ".join(sorted(file.stem for file in SHIPPED.glob("*.yaml")))
    raise UserError(f"--config {path}: no such file. These names are shipped: {shipped}.")


def _selects_group(key: str, value: str, folder: Path) -> bool:
    is_group = any(any((root / key).glob("*.yaml")) for root in (folder, SHIPPED))
    return is_group and re.fullmatch(r"[\w.-]+", value) is not None and value not in ("null", "none", "None")


def _read(path: Path) -> dict[Any, Any]:
    try:
        # Given bytes, the YAML parser detects UTF-16 and byte-order marks.
        with path.open("rb") as file:
            keys = OmegaConf.to_container(OmegaConf.load(file))
    except (yaml.YAMLError, OSError) as error:
        problem = " ".join(str(error).split())
        if "duplicate key" not in problem or (keys := dialect.read_with_repeated_keys(path)) is None:
            raise UserError(f"{path} is not a readable YAML config: {problem}") from None
    if not isinstance(keys, dict):
        raise UserError(f"{path} should hold keys such as `model:` and `dataset:`, not a list.")
    return keys


def _compose(path: Path, keys: dict[str, Any], groups: dict[str, str]) -> dict[str, Any]:
    """Merge the file with its `defaults:`, which Hydra looks for beside it and then among the shipped configs."""
    if "hydra" in keys:
        raise UserError("hydra: meshtune uses Hydra only to compose configs. Remove the key.")
    defaults = keys.pop("defaults", None) or []
    if not isinstance(defaults, list):
        raise UserError(f"{path}: defaults should be a list, such as [{{model: smollm2_135m}}].")
    if not defaults and not groups:
        return keys
    listed = {group for entry in defaults if isinstance(entry, dict) for group in entry}
    keys["defaults"] = defaults if "_self_" in defaults else [*defaults, "_self_"]
    keys["hydra"] = {"searchpath": [f"file://{SHIPPED}"]}
    # Through the store, the file may have any name; from a folder Hydra reads only *.yaml.
    ConfigStore.instance().store(_PRIMARY, keys)
    choices = [f"{'' if group in listed else '+'}{group}='{option}'" for group, option in groups.items()]
    try:
        with initialize_config_dir(str(path.parent.resolve()), version_base="1.3"):
            composed: DictConfig = compose(_PRIMARY, choices)
    except MissingConfigException as error:
        missing = error.missing_cfg_file or ""
        options = error.options or [file.stem for file in SHIPPED.glob("*.yaml")]
        raise UserError(f"{path}: there is no config '{missing}'. {suggest(Path(missing).name, options)}") from None
    except (HydraException, yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path}: defaults: {' '.join(str(error).replace(_PRIMARY, path.name).split())}") from None
    merged: Any = OmegaConf.to_container(composed)
    return merged


def _set(keys: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key, creating the sections on the way."""
    # A plan's keys are module patterns, which have dots of their own.
    *parents, last = key.split(".", 2 if key.startswith("distributed.tp_plan.") else -1)
    node: Any = keys
    for part in parents:
        slot = _slot(node, part, key)
        if isinstance(node, dict) and node.get(slot) is None:
            node[slot] = {}
        node = node[slot]
    node[_slot(node, last, key)] = value


def _slot(node: Any, part: str, key: str) -> int | str:
    if isinstance(node, dict):
        return part
    if not isinstance(node, list):
        raise UserError(f"{key}: cannot set '{part}' inside the value {node!r}.")
    if not part.isdigit() or int(part) >= len(node):
        raise UserError(f"{key}: this is a list, so '{part}' should be an index from 0 to {len(node) - 1}.")
    return int(part)


def _escape_interpolations(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escape_interpolations(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape_interpolations(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
