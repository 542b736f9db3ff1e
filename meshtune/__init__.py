"""Fine-tune stock Hugging Face language models from one YAML file. The names here are the whole public API."""

import pkgutil
from typing import TYPE_CHECKING, Any

from meshtune.cli import command_line
from meshtune.components.config.loader import load_config
from meshtune.components.errors import UserError
from meshtune.components.launch.process import quiet_torchao

if TYPE_CHECKING:
    from meshtune.api import train
    from meshtune.recipes.train import FinetuneRecipe

__all__ = ["FinetuneRecipe", "UserError", "command_line", "load_config", "train"]

# These import torch, which `--help` and a config error should not have to wait for.
_ON_FIRST_USE = {"FinetuneRecipe": "meshtune.recipes.train", "train": "meshtune.api"}


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'meshtune' has no attribute '{name}'")
    with quiet_torchao():
        return pkgutil.resolve_name(f"{_ON_FIRST_USE[name]}:{name}")


def __dir__() -> list[str]:
    return __all__
