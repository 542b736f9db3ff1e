"""Telling an Automodel file from one of ours, and reading values as Automodel spells them."""

import ast
import re
from typing import Any

from meshtune.components.config import validation
from meshtune.components.config.tree import mapped

PACKAGE = "nemo_automodel."
# We have no `_target_` in these, so it cannot be one of our configs that has.
_SECTIONS_WITH_TARGETS = ("model", "distributed", "peft", "loss_fn", "rng", "dataloader", "autopipeline")
_ENVIRONMENT_VARIABLE = re.compile(r"(?<!\\)\$(?:\{ *([A-Z_][A-Z\d_]*) *(,[^{}]*)?\}|([A-Z_][A-Z\d_]*)\b)")
_WORDS = {"none": None, "None": None, "true": True, "false": False}
_TEMPLATES = ("chat_template", "system", "prompt", "completion", "text")
# Automodel's fine-tuning recipe does not read these either.
_UNREAD = ("ci", "skypilot", "nemo_run", "benchmark", "longalign", "tokenizer")
# Keys that only Automodel has, and that are translated to text keys of ours.
_OWN_TEXT_KEYS = re.compile(
    r".*\.(column_mapping\..*|dataset_name|path_or_dataset(_id)?(\.\d+)?|pretrained_model_name_or_path|\w+_dir)"
)
SECRETS = ("hf_token", "wandb_key")


def is_automodel(keys: dict[Any, Any]) -> bool:
    """Whether a file names a class that only Automodel has. Section names alone are ours too, or could be typos."""
    targets = {name: section.get("_target_") for name, section in keys.items() if isinstance(section, dict)}
    return (
        any(targets.get(name) for name in _SECTIONS_WITH_TARGETS)
        or any(str(target).startswith(PACKAGE) for target in targets.values())
        or str(keys.get("recipe")).endswith(("RecipeForNextTokenPrediction", "RecipeForVLM"))
    )


def keeps_spelling(key: str, reading: Any) -> bool:
    is_own_text = _OWN_TEXT_KEYS.fullmatch(key) is not None and not isinstance(reading, bool)
    return is_own_text or validation.keeps_spelling(_as_ours(key), reading)


def _as_ours(key: str) -> str:
    return re.sub(r"^validation_dataset\w+", "validation_dataset", key)


def is_unread(section: Any) -> bool:
    """A leading underscore is how Automodel's files park a section or a YAML anchor."""
    return section in _UNREAD or str(section).startswith("_")


def respell(keys: dict[Any, Any]) -> dict[Any, Any]:
    """The file, ready for overrides and interpolation. Unread sections are emptied, as they name unset secrets."""
    return mapped({name: {} if is_unread(name) else value for name, value in keys.items()}, _respell)


def _respell(key: str, value: Any) -> Any:
    name = key.rpartition(".")[2]
    if not isinstance(value, str):
        return value
    if value in ("none", "None"):
        return None
    if name in SECRETS:
        return "(secret)"
    if name == "collate_fn":
        return {"_target_": value}
    if name in _TEMPLATES:
        return value
    return _ENVIRONMENT_VARIABLE.sub(lambda match: f"${{oc.env:{match[1] or match[3]}{match[2] or ''}}}", value)


def read_literal(key: str, value: Any) -> Any:
    """Automodel reads any string as a Python literal if it can: `none`, `"1e-8"`, `(0.9, 0.95)`."""
    if not isinstance(value, str) or key.rpartition(".")[2] in _TEMPLATES:
        return value
    if _OWN_TEXT_KEYS.fullmatch(key) or validation.takes_only_text(_as_ours(key)) or key.startswith("slurm.env_vars."):
        return None if value in ("none", "None") else value
    try:
        literal = _WORDS[value] if value in _WORDS else ast.literal_eval(value)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return value
    if isinstance(literal, tuple):
        return list(literal)
    return literal if isinstance(literal, int | float | list | dict | None) else value
