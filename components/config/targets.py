"""Checking the keys that go to a library: the optimizer's arguments and the model's settings.

That takes a slow import, so it happens last, and only for a config that has such keys.
"""

import inspect
import re
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from meshtune.components.config.importing import import_target
from meshtune.components.config.schema import DEFAULT_OPTIMIZER, Config, ModelConfig, OptimizerConfig
from meshtune.components.config.validation import key_hint
from meshtune.components.errors import RunError, UserError, first_line, suggest

# Spellings that transformers converts on the way in, so that they are not attributes afterwards.
_OLDER_MODEL_KEYS = ("rope_theta", "rope_scaling", "partial_rotary_factor", "torch_dtype", "head_dim", "use_cache")
_DTYPES = ("float32", "bfloat16", "float16", "float64", "float", "half", "double")
_MOST_LAYERS = 10_000
_MODEL_CODE = ("transformers", "meshtune.components.model.")
_OTHER_CAUSES = re.compile(r"gloo|nccl|cuda|by peer|broken pipe|timed out", re.IGNORECASE)


def check_library_keys(config: Config) -> None:
    if config.optimizer.model_extra or config.optimizer.target != DEFAULT_OPTIMIZER:
        optimizer_class(config.optimizer)
    for index, group in enumerate(config.param_groups):
        _check_arguments(optimizer_class(config.optimizer), config.optimizer, group.arguments, f"param_groups.{index}")
    if isinstance(config.model.config, dict):
        from transformers import CONFIG_MAPPING

        model_type = config.model.config["model_type"]
        if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
            hint = suggest(str(model_type), CONFIG_MAPPING.keys()).split("Choose from")[0]
            raise UserError(f"model.config.model_type: transformers has no model '{model_type}'. {hint}")
        check_model_keys(CONFIG_MAPPING[model_type], config.model.config, "model.config")


def optimizer_class(config: OptimizerConfig) -> Any:
    """Import the target, which may also be a function, and check the section's keys against its signature."""
    import torch

    try:
        target = import_target(config.target, "optimizer._target_")
    except UserError:
        if not config.target.startswith("torch."):
            raise
        hint = suggest(config.target, [f"torch.optim.{name}" for name in torch.optim.__all__ if name[0].isupper()])
        raise UserError(f"optimizer._target_: cannot import '{config.target}'. {hint}") from None
    is_class = isinstance(target, type) and issubclass(target, torch.optim.Optimizer)
    if not is_class and not (inspect.isfunction(target) and [*inspect.signature(target).parameters][:1] == ["params"]):
        raise UserError(
            f"optimizer._target_: '{config.target}' is not a torch.optim.Optimizer class, nor a function of `params`."
        )
    _check_arguments(target, config, config.arguments, "optimizer")
    return target


def _check_arguments(target: Any, config: OptimizerConfig, keys: Iterable[str], section: str) -> None:
    import torch

    parameters = list(inspect.signature(target).parameters.values())[1:]
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
        known = [parameter.name for parameter in parameters]
        known += ["betas"] if target is getattr(torch.optim, "Muon", None) else []  # For the AdamW beside it.
        for key in keys:
            if key not in known:
                own = "_target_" if section == "optimizer" else "match"
                hint = key_hint(f"optimizer.{key}", [*known, own]).replace("'optimizer.", "'")
                raise UserError(f"{section}.{key}: {config.target} has no such argument. {hint}")


def with_the_weight_decay(config: Config) -> Config:
    """The schema knows the defaults of torch's usual optimizers. Any other's is read from its signature."""
    if config.optimizer.weight_decay is not None:
        return config
    parameter = inspect.signature(optimizer_class(config.optimizer)).parameters.get("weight_decay")
    if parameter is None or not isinstance(parameter.default, int | float):
        return config
    optimizer = config.optimizer.model_copy(update={"weight_decay": float(parameter.default)})
    return config.model_copy(update={"optimizer": optimizer})


def check_model_keys(config_class: Any, settings: Mapping[str, Any], section: str, also: Iterable[str] = ()) -> None:
    """transformers stores any setting it is given, so a misspelt one would leave the default in place."""
    known = {*inspect.signature(config_class).parameters, *config_class.attribute_map, *_OLDER_MODEL_KEYS, *also}
    known |= {"model_type", "tie_word_embeddings"}
    for key, value in settings.items():
        if key not in known:
            raise UserError(f"{section}.{key}: {config_class.__name__} has no such setting. {suggest(str(key), known)}")
        if wanted := _wanted_instead(key, value):
            raise UserError(f"{section}.{key}: should be {wanted}, but got {value!r:.200}.")


def _wanted_instead(key: str, value: Any) -> str | None:
    """Wrong values that transformers takes, and that would fail only in the middle of a run, or never end."""
    is_number = isinstance(value, int | float)
    if key.endswith(("dropout", "pdrop", "dropout_prob")) and is_number and not 0 <= value <= 1:
        return "a probability, from 0 to 1"
    if key.endswith(("_layers", "n_layer")) and is_number and value > _MOST_LAYERS:
        return f"at most {_MOST_LAYERS:,}"
    if key in ("dtype", "torch_dtype") and value is not None and value not in _DTYPES:
        return f"one of {', '.join(_DTYPES)}"
    return None


@contextmanager
def blaming_model_settings(model: ModelConfig) -> Iterator[None]:
    """transformers checks few settings, and fails when it uses one. Only those that the user wrote are blamed."""
    written = {
        "model.config": model.config if isinstance(model.config, dict) else {},
        "model.overrides": model.overrides,
    }
    try:
        yield
    except (RunError, OSError):
        raise
    except Exception as error:
        keys = " and ".join(key for key, settings in written.items() if settings)
        modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__)]
        if not keys or _OTHER_CAUSES.search(str(error)) or not any(name.startswith(_MODEL_CODE) for name in modules):
            raise
        raise UserError(
            f"{keys}: the model fails with these settings ({type(error).__name__}: {first_line(error):.300}). "
            f"Check the values of {', '.join(name for settings in written.values() for name in settings)}."
        ) from None
