"""A file, its `defaults:` and the overrides to one tree of plain keys."""

import glob
import re
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any

from hydra import compose
from hydra.core.config_store import ConfigStore
from hydra.errors import MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, InterpolationResolutionError, OmegaConfBaseException

from meshtune.components.config.expansion import SCHEME, expanding, own_hydra
from meshtune.components.config.limits import Budget
from meshtune.components.config.overrides import Overrides, parse_value, set_key
from meshtune.components.config.parsing import resolve_scalars
from meshtune.components.config.tree import replaced
from meshtune.components.config.validation import keeps_spelling, plain_default
from meshtune.components.errors import UserError, first_line, suggest

SHIPPED = Path(str(resources.files("meshtune.configs")))
_PRIMARY = "_meshtune_primary_"


def expand(
    path: Path,
    written: dict[Any, Any],
    pairs: Overrides,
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
            keys = expansion.counted(escape_interpolations(defaults)) | resolve_scalars(keys, is_text)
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
    keys["hydra"] = {"searchpath": escape_interpolations([f"{SCHEME}://{root}" for root in folders])}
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


def escape_interpolations(node: Any) -> Any:
    return replaced(node, r"(\\*)\$\{", r"\1\1\\${")
