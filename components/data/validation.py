"""How validation data is read where the keys that it takes from the training data leave it open."""

import logging
from collections.abc import Sequence
from typing import Any

from meshtune.components.config.dataset import FORMAT_KEYS, INHERITED_KEYS, DatasetConfig
from meshtune.components.config.method import RowKind
from meshtune.components.data.formats.converter import Converter
from meshtune.components.data.reading.sources import Source
from meshtune.components.errors import UserError

logger = logging.getLogger(__name__)

_WORDING = (*FORMAT_KEYS, "system")
_DEFAULTS = DatasetConfig.model_validate({"path": "any"})


def fitted(config: DatasetConfig, source: Source, train: Sequence[DatasetConfig], kind: RowKind) -> DatasetConfig:
    """`config`, with the keys of the mix's dataset that its rows are like, or without those that they do not fit."""
    wordings = [_values(dataset, _WORDING) for dataset in train]
    unset = _values(_DEFAULTS, FORMAT_KEYS)
    if _values(config, FORMAT_KEYS) == unset and any(wording != wordings[0] for wording in wordings):
        # Templates that fit say more about a file than a format that is detected in it.
        formats = [format_of(config.model_copy(update=wording), source, kind) for wording in wordings]
        like = [dataset for dataset, name in zip(train, formats, strict=True) if name]
        if like := sorted(like, key=lambda dataset: _values(dataset, FORMAT_KEYS) == unset):
            logger.info("%s is read as %s is.", source.label, like[0].origin)
            open_keys = [key for key in INHERITED_KEYS if getattr(config, key) == getattr(_DEFAULTS, key)]
            return config.model_copy(update=_values(like[0], open_keys))

    is_inherited = _values(config, _WORDING) in wordings and _values(config, _WORDING) != _values(_DEFAULTS, _WORDING)
    if not is_inherited or format_of(config, source, kind):
        return config
    for keys in (FORMAT_KEYS, _WORDING):
        plain = config.model_copy(update=_values(_DEFAULTS, keys))
        if name := format_of(plain, source, kind, whole_row=True):
            dropped = ", ".join(f"dataset.{key}" for key in keys if getattr(config, key) != getattr(plain, key))
            logger.warning(
                "%s does not fit %s, so it is read as format %s. To say so yourself, set validation_dataset.format.",
                *(source.label, dropped, name),
            )
            return plain
    return config


def _values(config: DatasetConfig, keys: Sequence[str]) -> dict[str, Any]:
    return {key: getattr(config, key) for key in keys}


def format_of(config: DatasetConfig, source: Source, kind: RowKind, whole_row: bool = False) -> str | None:
    """The format in which `config` reads the first rows, if it can.

    With `whole_row`, a column `text` beside others does not count: those are more likely a prompt and its reply.
    """
    if source.is_megatron:
        is_plain = not any(getattr(config, key) for key in _WORDING if key != "format")
        return "megatron" if is_plain and config.format in ("auto", "megatron") else None
    if config.format == "megatron":
        return None
    converter = Converter(config, "validation_dataset", kind)
    try:
        list(converter.examples(source, 10))
    except UserError:
        if converter.format is None or (config.system and converter.format in ("text", "tokenized")):
            return None
    return None if whole_row and converter.format == "text" and converter.unused_columns else converter.format
