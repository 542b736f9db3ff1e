"""The `dataset`, `validation_dataset` and `packed_sequence` sections."""

from typing import Literal

from pydantic import Field, PositiveInt

from meshtune.components.config.section import Section


class DatasetConfig(Section):
    path: str
    """A file, glob, folder or hub id."""
    format: Literal["auto", "messages", "prompt_completion", "text", "tokenized"] = "auto"
    system: str | None = None
    prompt: str | None = None
    completion: str | None = None
    chat_template: str | None = None
    max_length: int = Field(2048, ge=2)
    limit: PositiveInt | None = None
    shuffle: bool = True


class PackedSequenceConfig(Section):
    packed_sequence_size: Literal[0] = 0
