"""Keys that go to other libraries: the optimizer's arguments and the model's settings.

Checking them takes a slow import, so it happens last, and only for a config that has such keys.
"""

import inspect
import pkgutil
from collections.abc import Iterable, Mapping
from typing import Any

from meshtune.components.config.schema import Config, OptimizerConfig
from meshtune.components.errors import UserError, first_line, suggest

# Spellings that transformers converts on the way in, so that they are not attributes afterwards.
_OLDER_MODEL_KEYS = ("rope_theta", "rope_scaling", "partial_rotary_factor", "torch_dtype", "head_dim", "use_cache")


def check_library_keys(config: Config) -> None:
    if config.optimizer.model_extra or config.optimizer.target != OptimizerConfig.model_fields["target"].default:
        optimizer_class(config.optimizer)
    if isinstance(config.model.config, dict):
        from transformers import CONFIG_MAPPING

        model_type = config.model.config["model_type"]
        if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
            hint = suggest(str(model_type), CONFIG_MAPPING.keys()).split("Choose from")[0]
            raise UserError(f"model.config.model_type: transformers has no model '{model_type}'. {hint}")
        check_model_keys(CONFIG_MAPPING[model_type], config.model.config, "model.config")


def optimizer_class(config: OptimizerConfig) -> Any:
    """Import the target, and check the section's keys against its signature."""
    import torch

    try:
        target = pkgutil.resolve_name(config.target)
    except (ImportError, AttributeError, ValueError) as error:
        stock = [f"torch.optim.{name}" for name in torch.optim.__all__ if name[0].isupper()]
        hint = suggest(config.target, stock) if config.target.startswith("torch.") else first_line(error)
        raise UserError(f"optimizer._target_: cannot import '{config.target}'. {hint}") from None
    if not (isinstance(target, type) and issubclass(target, torch.optim.Optimizer)):
        raise UserError(f"optimizer._target_: '{config.target}' is not a torch.optim.Optimizer class.")
    parameters = list(inspect.signature(target).parameters.values())[1:]
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
        known = [parameter.name for parameter in parameters]
        for key in config.arguments:
            if key not in known:
                hint = suggest({"learning_rate": "lr"}.get(key, key), [*known, "_target_"])
                raise UserError(f"optimizer.{key}: {config.target} has no such argument. {hint}")
    return target


def check_model_keys(config_class: Any, settings: Mapping[str, Any], section: str, also: Iterable[str] = ()) -> None:
    """transformers stores any setting it is given, so a misspelt one would leave the default in place."""
    known = {*inspect.signature(config_class).parameters, *config_class.attribute_map, *_OLDER_MODEL_KEYS, *also}
    known |= {"model_type", "tie_word_embeddings"}
    for key in settings:
        if key not in known:
            raise UserError(f"{section}.{key}: {config_class.__name__} has no such setting. {suggest(key, known)}")
