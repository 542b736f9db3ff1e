"""A YAML file and overrides to a `Config`, and back."""

import glob
import hashlib
import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from hydra import compose
from hydra.core.config_store import ConfigStore
from hydra.errors import MissingConfigException
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import GrammarParseError, InterpolationResolutionError, OmegaConfBaseException

from meshtune.components.config.automodel import dialect
from meshtune.components.config.automodel.translate import translate
from meshtune.components.config.expansion import SCHEME, expanding, own_hydra
from meshtune.components.config.limits import Budget
from meshtune.components.config.overrides import parse_value, set_key, split_overrides
from meshtune.components.config.parsing import RepeatedKeyError, read, resolve_scalars
from meshtune.components.config.schema import Config
from meshtune.components.config.switching.tools import tool_of
from meshtune.components.config.switching.translate import translate as translate_switched
from meshtune.components.config.targets import check_library_keys
from meshtune.components.config.tree import leaves, replaced
from meshtune.components.config.validation import check_values, keeps_spelling, plain_default, validate
from meshtune.components.errors import UserError, explaining_os_errors, first_line, suggest

logger = logging.getLogger(__name__)

SHIPPED = Path(str(resources.files("meshtune.configs")))
_PRIMARY = "_meshtune_primary_"
_DICT = Path("The config")
"""A dict is read as a file of this name in the working directory would be."""


def load_config(name: str | Path | Mapping[str, Any] | Config, overrides: Sequence[str] = ()) -> Config:
    """Read a YAML file, a config shipped under that name, or a dict of the same keys, and apply overrides to it."""
    return load_for_ranks(name, overrides, None)


@explaining_os_errors()
def load_for_ranks(
    name: str | Path | Mapping[str, Any] | Config,
    overrides: Sequence[str],
    ranks: int | None,
    check: Callable[[Config], None] | None = None,
) -> Config:
    """Other tools' files give the batch of one device, so it matters how many `ranks` are about to start.

    `check` sees the config before the checks that need slow imports.
    """
    if isinstance(name, str | os.PathLike):
        path = _find(Path(os.path.expanduser(name)))  # noqa: PTH111 (pathlib's raises for an unknown user)
        written = _read(path)
    else:
        path, written = _DICT, _keys_of(name)
    is_automodel, tool = dialect.is_automodel(written), tool_of(written)
    pairs = split_overrides(overrides, allow_flags=is_automodel or tool is not None)
    defaults = {"output_dir": f"runs/{_name_after(written, pairs) if path is _DICT else path.stem}"}
    if is_automodel:
        # Automodel's defaults are not ours, and are known only after the translation.
        keys = _expand(path, dialect.respell(written), pairs, {}, dialect.keeps_spelling, lambda _: None)
        keys = defaults | translate(keys, written, [key for key, _ in pairs], path.name)
    elif tool:
        if "RANK" in os.environ and os.environ.get("WORLD_SIZE", "").isdigit():
            ranks = int(os.environ["WORLD_SIZE"])
        keys, pairs = translate_switched(tool, written, pairs, path, ranks)
        keys = _expand(path, _escape_interpolations(keys), pairs, defaults)
    else:
        keys = _expand(path, written, pairs, defaults)
    check_values(keys)
    config = validate(keys)
    if check:
        check(config)
    check_library_keys(config)
    return config


def to_yaml(config: Config) -> str:
    """YAML that loads to the same config."""
    return OmegaConf.to_yaml(_escape_interpolations(config.model_dump(mode="json")))


def from_yaml(path: Path) -> dict[str, Any]:
    """The keys that `to_yaml` wrote, unchecked. Unlike `load_config`, it imports nothing and looks nothing up."""
    return replaced(resolve_scalars(_read(path), keeps_spelling), r"(\\*)\1\\\$\{", r"\1${")


def _find(path: Path) -> Path:
    for candidate in (path, SHIPPED / path, SHIPPED / f"{path}.yaml"):
        if candidate.is_file():
            return candidate
    shipped = ", ".join(sorted(file.stem for file in SHIPPED.glob("*.yaml")))
    raise UserError(f"--config {path}: no such file. These names are shipped: {shipped}.")


def _read(path: Path) -> dict[Any, Any]:
    try:
        keys = read(path)
    except RepeatedKeyError:
        keys = read(path, allow_repeats=True)
        if not isinstance(keys, dict) or not (dialect.is_automodel(keys) or tool_of(keys)):
            raise
        logger.warning("%s has a key twice. As in the tool that it is from, the last one counts.", path.name)
    if not isinstance(keys, dict):
        raise UserError(f"{path} should hold keys such as `model:` and `dataset:`, not a list.")
    return keys


def _keys_of(config: Any) -> dict[str, Any]:
    if isinstance(config, Config):
        return _escape_interpolations(config.model_dump(mode="json")) | {"overwrite": config.overwrite}
    if not isinstance(config, Mapping):
        raise UserError(f"The config should be a path, a shipped name or a dict, but got {config!r:.200}.")
    return _as_in_yaml(config, "", Budget(str(_DICT)), 0)


def _as_in_yaml(value: Any, key: str, budget: Budget, depth: int) -> Any:
    """A copy, with only the types that a file can hold."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif hasattr(value, "tolist") and not isinstance(value, type):  # NumPy's numbers and arrays.
        value = value.tolist()
    budget.count(value if isinstance(value, str) else "", depth)
    if isinstance(value, Mapping):
        return {name: _as_in_yaml(item, f"{key}.{name}".lstrip("."), budget, depth + 1) for name, item in value.items()}
    if isinstance(value, list | tuple | ListConfig):
        return [_as_in_yaml(item, f"{key}.{index}", budget, depth + 1) for index, item in enumerate(value)]
    if not isinstance(value, str | int | float | None):
        raise UserError(
            f"{key}: should be text, a number, a list or a dict, so that the config can be saved, but got "
            f"{value!r:.200}. Name code as in 'torch.optim.SGD' or 'file.py:function'."
        )
    return value


def _name_after(keys: dict[str, Any], pairs: list[tuple[str, str]]) -> str:
    """The same call finds its earlier run, and a changed one starts another."""
    settings = [pair for pair in (*sorted(leaves(keys), key=str), *pairs) if pair[0] != "overwrite"]
    return f"python-{hashlib.sha256(repr(settings).encode()).hexdigest()[:8]}"


def _expand(
    path: Path,
    written: dict[Any, Any],
    pairs: list[tuple[str, str]],
    defaults: dict[str, Any],
    is_text: Callable[[str, Any], bool] = keeps_spelling,
    default_of: Callable[[str], Any] = plain_default,
) -> dict[str, Any]:
    """The file with its `defaults:` and the overrides merged in, and every `${..}` replaced."""
    groups = {key: value for key, value in pairs if _selects_group(key, value, path.parent)}
    try:
        with expanding(str(path), default_of) as expansion:
            keys = _compose(path, expansion.counted_file(written), groups)
            for key, text in pairs:
                if key.startswith("method.") and isinstance(keys.get("method"), str):
                    keys["method"] = {"name": keys["method"]}
                if key not in groups:
                    set_key(keys, key, expansion.counted(parse_value(key, text)))
            Budget(f"{path}, with its overrides,").count_all(keys)
            keys = expansion.counted(_escape_interpolations(defaults)) | resolve_scalars(keys, is_text)
            resolved: Any = OmegaConf.to_container(OmegaConf.create(keys), resolve=True, throw_on_missing=True)
    except (OmegaConfBaseException, RecursionError) as error:
        raise UserError(_describe(error, path)) from None
    Budget(str(path)).count_all(resolved)
    return resolved


def _describe(error: OmegaConfBaseException | RecursionError, path: Path) -> str:
    if isinstance(error, RecursionError) or "recursion depth" in str(error):
        return f"{path}: a ${{..}} names a section that holds it, or is nested too deeply."
    if not isinstance(error, InterpolationResolutionError | GrammarParseError):
        return f"{path}: {error.full_key}: {first_line(error)}"
    problem = first_line(error).rpartition("raised while resolving interpolation: ")[2].rstrip(".")
    return f"{error.full_key}: {problem:.200}. For a literal ${{, write \\${{."


def _selects_group(key: str, value: str, folder: Path) -> bool:
    is_option = re.fullmatch(r"[\w.-]+", value) is not None and value not in ("null", "none", "None")
    return is_option and any(glob.glob("*.yaml", root_dir=root / key) for root in (folder, SHIPPED))  # noqa: PTH207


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
    folders = path.parent.resolve(), SHIPPED
    keys["hydra"] = {"searchpath": _escape_interpolations([f"{SCHEME}://{root}" for root in folders])}
    choices = [f"{'' if group in listed else '+'}{group}='{option}'" for group, option in groups.items()]
    try:
        with own_hydra():
            # Through the store, the file may have any name; from a folder Hydra reads only *.yaml.
            ConfigStore.instance().store(_PRIMARY, keys)
            composed: DictConfig = compose(_PRIMARY, choices)
    except MissingConfigException as error:
        missing = error.missing_cfg_file or ""
        options = error.options or [file.stem for file in SHIPPED.glob("*.yaml")]
        raise UserError(f"{path}: there is no config '{missing}'. {suggest(Path(missing).name, options)}") from None
    except (UserError, OSError):
        raise
    except Exception as error:  # Hydra checks the shape of a `defaults:` entry with asserts.
        problem = " ".join(str(error).replace(_PRIMARY, path.name).split())
        raise UserError(f"{path}: defaults: {problem or 'an entry should be a name, or `group: name`.'}") from None
    merged: Any = OmegaConf.to_container(composed)
    return merged


def _escape_interpolations(node: Any) -> Any:
    return replaced(node, r"(\\*)\$\{", r"\1\1\\${")
