"""A model's own processor, which turns an image into pixels and into the tokens that stand for it."""

import copy
import json
from collections.abc import Mapping
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import is_torchvision_available

from meshtune.components.errors import UserError, first_line, import_extra, suggest
from meshtune.components.model.hub import Home

LEGACY_TEMPLATE = "chat_template.json"
_OF_IMAGES, _OF_ALL = "preprocessor_config.json", "processor_config.json"


def has_processor_files(home: Home) -> bool:
    return any((home.folder / name).is_file() for name in (_OF_IMAGES, _OF_ALL))


def legacy_template(home: Home) -> str | None:
    """A processor reads this file, and a tokenizer does not."""
    file = home.folder / LEGACY_TEMPLATE
    return json.loads(file.read_bytes())["chat_template"] if file.is_file() else None


def load_processor(
    home: Home,
    config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    options: Mapping[str, Any],
    trust_remote_code: bool,
) -> Any:
    import_extra("PIL", extra="images", needed_for="Training on images")
    # A processor may add tokens to its tokenizer. Pillow's pixels do not depend on what else is installed.
    parts = {"tokenizer": copy.deepcopy(tokenizer), "backend": "pil"}
    try:
        loader = transformers.AutoProcessor
        if "video_processor" in (stock := _processor_class(home, config)).get_attributes():
            # That part needs torchvision, and is never called.
            loader = type(stock.__name__, (stock,), {"check_argument_for_proper_class": lambda *_: None})
            parts["video_processor"] = _NoVideos()
        processor = loader.from_pretrained(str(home.folder), trust_remote_code=trust_remote_code, **parts, **options)
        known = {*processor.image_processor.valid_kwargs.__annotations__, *vars(processor.image_processor)}
    except Exception as error:  # Each processor raises its own kinds.
        needs_it = "torchvision" in str(error).lower() and not is_torchvision_available()
        cause = (
            "it needs torchvision. In meshtune's folder: pip install '.[torchvision]'"
            if needs_it
            else first_line(error)
        )
        raise UserError(f"model: cannot load the processor of '{home.name}': {cause}") from None
    for name in options.keys() - known - vars(processor).keys():
        raise UserError(f"model.processor.{name}: this model's processor has no such setting. {suggest(name, known)}")
    # What the processor passes with each call wins over its files, also for whoever loads the export.
    passed = getattr(processor, "images_kwargs", {})
    passed = passed | getattr(processor.valid_processor_kwargs, "_defaults", {}).get("images_kwargs", {})
    for name, value in options.items():
        if passed.get(name, value) != value and name not in vars(processor):
            raise UserError(
                f"model.processor.{name}: {type(processor).__name__} always uses {passed[name]}, whatever its files "
                "say. Leave it out."
            )
    return processor


class _NoVideos(dict[str, Any]):
    """Some processors read a setting of their part for videos even when they are given none."""

    model_input_names = ()

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


def _processor_class(home: Home, config: PreTrainedConfig) -> Any:
    files = [home.folder / name for name in (_OF_ALL, _OF_IMAGES) if (home.folder / name).is_file()]
    names = (json.loads(file.read_bytes()).get("processor_class", "") for file in files)
    named = next((getattr(transformers, name) for name in names if name and hasattr(transformers, name)), None)
    return named or transformers.PROCESSOR_MAPPING[type(config)]


def with_options(files: Mapping[str, bytes], options: Mapping[str, Any]) -> dict[str, bytes]:
    """The processor's files, changed so that stock code treats images as the run did."""
    found = {name: json.loads(files[name]) for name in (_OF_IMAGES, _OF_ALL) if name in files and options}
    whole = found.get(_OF_ALL, {})
    for name, value in options.items():
        owners = [whole] if name in whole else []
        for owner in filter(None, (*owners, whole.get("image_processor"), found.get(_OF_IMAGES))):
            owner[name] = value
    return {**files, **{name: json.dumps(contents, indent=2).encode() + b"\n" for name, contents in found.items()}}
