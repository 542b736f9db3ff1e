"""A YAML file and overrides to a `Config`, and back."""

import hashlib
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import ListConfig, OmegaConf

from meshtune.components.config.composing import SHIPPED, escape_interpolations, expand
from meshtune.components.config.distributed import launched_ranks
from meshtune.components.config.limits import Budget
from meshtune.components.config.overrides import Overrides, split_overrides
from meshtune.components.config.parsing import RepeatedKeyError, read, resolve_scalars
from meshtune.components.config.schema import Config
from meshtune.components.config.switching.translate import is_foreign, translate
from meshtune.components.config.targets import check_library_keys
from meshtune.components.config.tree import leaves, replaced
from meshtune.components.config.validation import check_values, keeps_spelling, validate
from meshtune.components.errors import UserError, explaining_os_errors

logger = logging.getLogger(__name__)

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
    pairs = split_overrides(overrides, allow_flags=is_foreign(written))
    defaults = {"output_dir": f"runs/{_name_after(written, pairs) if path is _DICT else path.stem}"}
    if is_foreign(written):
        keys = translate(path, written, pairs, defaults, launched_ranks() or ranks)
    else:
        keys = expand(path, written, pairs, defaults)
    check_values(keys)
    config = validate(keys)
    if check:
        check(config)
    check_library_keys(config)
    return config


def to_yaml(config: Config) -> str:
    """YAML that loads to the same config."""
    return OmegaConf.to_yaml(escape_interpolations(config.model_dump(mode="json")))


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
        if not isinstance(keys, dict) or not is_foreign(keys):
            raise
        logger.warning("%s has a key twice. As in the tool that it is from, the last one counts.", path.name)
    if not isinstance(keys, dict):
        raise UserError(f"{path} should hold keys such as `model:` and `dataset:`, not a list.")
    return keys


def _keys_of(config: Any) -> dict[str, Any]:
    if isinstance(config, Config):
        return escape_interpolations(config.model_dump(mode="json")) | {"overwrite": config.overwrite}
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


def _name_after(keys: dict[str, Any], pairs: Overrides) -> str:
    """The same call finds its earlier run, and a changed one starts another."""
    settings = [pair for pair in (*sorted(leaves(keys), key=str), *pairs) if pair[0] != "overwrite"]
    return f"python-{hashlib.sha256(repr(settings).encode()).hexdigest()[:8]}"
