"""Fine-tune stock Hugging Face language models from one YAML file. The names here are the whole public API."""

from typing import TYPE_CHECKING, Any

from meshtune.cli import command_line
from meshtune.components.config.loader import load_config
from meshtune.components.errors import UserError

if TYPE_CHECKING:
    from meshtune.recipes.train import FinetuneRecipe

__all__ = ["FinetuneRecipe", "UserError", "command_line", "load_config"]


def __getattr__(name: str) -> Any:
    # The recipe imports torch, which `--help` and a config error should not have to wait for.
    if name == "FinetuneRecipe":
        from meshtune.recipes.train import FinetuneRecipe

        return FinetuneRecipe
    raise AttributeError(f"module 'meshtune' has no attribute '{name}'")
