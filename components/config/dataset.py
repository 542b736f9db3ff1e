"""The `dataset`, `validation_dataset` and `packed_sequence` sections."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from meshtune.components.config.section import Section

Format = Literal[
    "auto", "messages", "sharegpt", "alpaca", "prompt_completion", "text", "squad", "hellaswag", "tokenized", "megatron"
]


class DatasetConfig(Section):
    path: str
    """A file, glob, folder or hub id. Not needed with `_target_`."""
    target: str | None = Field(default=None, alias="_target_")
    """A function or class of your own that returns the rows: `package.module.name` or `file.py:name`."""
    arguments: dict[str, Any] = Field(default_factory=dict)
    """What `_target_` is called with. Keys that this section does not know are moved here."""
    name: str | None = None
    """The configuration of a hub dataset, or the sheet of a workbook."""
    split: str | None = None
    """The split of a hub dataset or folder. By default `train`, or `validation` for validation data."""
    format: Format = "auto"
    """What a row holds. `auto` goes by the columns."""
    system: str | None = None
    """The system turn of chats that have none, as a template over the columns."""
    prompt: str | None = None
    """The user's turn, as a template over the columns, such as "{question}"."""
    completion: str | None = None
    """The reply to train on, as a template over the columns."""
    text: str | None = None
    """A document to train on in full, as a template over the columns."""
    chat_template: str | None = None
    """A Jinja string or file, or `none` to join prompt and completion as they are. By default the tokenizer's."""
    join: Literal["text", "tokens"] = "text"
    """Without a chat template: `tokens` tokenises prompt and reply each alone, with no separator and no EOS."""
    shifted_labels: bool = False
    """Whether each label of a `tokenized` row is the token after its position, as in Automodel's datasets."""
    train_on: Literal["replies", "last_reply", "all"] = "replies"
    """Which tokens of a chat are labelled."""
    parse_special_tokens: bool | None = None
    """Whether a special token spelled in the data becomes that token. By default only in `text` documents."""
    max_length: int = Field(2048, ge=2)
    """Tokens per sample. Longer chats are cut, and longer documents are split."""
    limit: PositiveInt | None = None
    """Read only this many rows, from the start."""
    skip_broken_rows: bool = False
    """Count rows that cannot be used, instead of stopping at the first."""
    shuffle: bool = True
    """A new order in every epoch. False keeps the file's order."""
    weight: PositiveFloat | None = None
    """This dataset's share of a mix, relative to the other weights. By default its size."""
    validation_share: float = Field(0, ge=0, lt=1)
    """The share of rows to hold out for validation."""

    @property
    def origin(self) -> str:
        """What messages call the dataset."""
        return self.target or self.path

    @property
    def target_arguments(self) -> dict[str, Any]:
        source = {"path": self.path, "name": self.name, "split": self.split}
        return {key: value for key, value in source.items() if value} | self.arguments

    @model_validator(mode="before")
    @classmethod
    def _other_keys_go_to_the_target(cls, keys: Any) -> Any:
        if not isinstance(keys, dict) or not keys.get("_target_") or not isinstance(keys.get("arguments", {}), dict):
            return keys
        known = {field.alias or name for name, field in cls.model_fields.items()}
        others = {key: value for key, value in keys.items() if key not in known}
        own = {key: value for key, value in keys.items() if key in known}
        return {"path": "", **own, "arguments": keys.get("arguments", {}) | others}

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if self.target is None and not self.path:
            raise ValueError("has an empty path. Name a file, glob, folder or hub id")
        if self.target is None and self.arguments:
            raise ValueError("has arguments, but no _target_ to call with them")
        return self

    @model_validator(mode="after")
    def _refuse_unused_templates(self) -> Self:
        pair = [key for key in ("prompt", "completion") if getattr(self, key) is not None]
        if pair and self.text is not None:
            raise ValueError(f"sets both text and {pair[0]}. Keep text for documents, or {pair[0]} for replies")
        if pair and self.format not in ("auto", "prompt_completion", "squad"):
            raise ValueError(f"sets {pair[0]}, which format {self.format} does not use. Remove one of the two")
        if self.text is not None and self.format not in ("auto", "text"):
            raise ValueError(f"sets text, which format {self.format} does not use. Remove one of the two")
        return self


class PackedSequenceConfig(Section):
    packed_sequence_size: NonNegativeInt = 0
    """Tokens per pack. Above 0, a batch is counted in packs instead of samples."""

    @field_validator("packed_sequence_size")
    @classmethod
    def _hold_a_label(cls, size: int) -> int:
        if size == 1:
            raise ValueError("is a number of tokens, and one token holds no label. Use 0 for no packing, or 2048")
        return size
