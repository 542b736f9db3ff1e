"""The `dataset`, `validation_dataset` and `packed_sequence` sections."""

import codecs
import re
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from meshtune.components.config.section import Section

Format = Literal[
    "auto", "messages", "sharegpt", "alpaca", "prompt_completion", "text", "squad", "hellaswag", "tokenized",
    "megatron", "explicit", "implicit", "openai", "orca", "prompt", "donut",
]  # fmt: skip
_FORMATS_THAT_USE = {
    "prompt": ("auto", "prompt_completion", "squad", "explicit", "prompt", "donut"),
    "completion": ("auto", "prompt_completion", "squad"),
    "text": ("auto", "text"),
    "messages": ("auto", "messages", "sharegpt"),
    **dict.fromkeys(
        ("chosen", "rejected"), ("auto", "tokenized", "messages", "sharegpt", "alpaca", "explicit", "orca", "implicit")
    ),
}
FORMAT_KEYS = ("format", *_FORMATS_THAT_USE)
"""Together, these say what a row holds."""
INHERITED_KEYS = (
    *FORMAT_KEYS,
    *("system", "ignore_columns", "encoding", "quoting", "chat_template_kwargs", "join", "shifted_labels", "train_on"),
    *("parse_special_tokens", "max_length", "skip_broken_rows", "label", "margin"),
    *("image", "image_folder", "fetch_images"),
)
"""What validation data takes from the training data. So it does `chat_template`, even where its own is null."""
_FILE_KEYS = ("revision", "encoding", "quoting", "shuffle_seed")
ROW_SLICE = re.compile(r"(\w+)\[(\d*):(\d*)\]")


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
    """The split of a hub dataset or folder. By default the only one, or else `train`, or `validation` for validation
    data. A single file is the split `train`."""
    shuffle_seed: NonNegativeInt | None = None
    """Shuffle a hub dataset's split with this seed before a slice such as `train[:1000]` is taken of it."""
    revision: str | None = None
    """A branch, tag or commit of a hub dataset. By default its default branch."""
    streaming: bool = False
    """Fetch and tokenise only as many rows as `step_scheduler.max_steps` needs."""
    encoding: str | None = None
    """The encoding of text files, such as `cp1250`. By default UTF-8, and a guess for a file that is not."""
    quoting: bool | None = None
    """Whether quotes enclose the cells of a table. By default they do, except in a TSV whose quotes do not pair up."""
    format: Format = "auto"
    """What a row holds. `auto` goes by the columns."""
    system: str | None = None
    """The system turn of chats that have none, as a template over the columns."""
    prompt: str | None = None
    """The user's turn, as a template over the columns, such as "{question}"."""
    completion: str | None = None
    """The reply to train on, as a template over the columns."""
    chosen: str | None = None
    """The better reply of a preference pair, as a template over the columns."""
    rejected: str | None = None
    """The worse reply of a preference pair, as a template over the columns."""
    label: str | None = None
    """For KTO: whether the reply is a good one, as a template over the columns. By default the column `label`."""
    margin: str | None = None
    """For a reward model: how far the chosen score should lead, as a template. By default the column `margin`, or 0."""
    text: str | None = None
    """A document to train on in full, as a template over the columns."""
    messages: str | None = None
    """The column that holds the chat. By default `messages`, `conversations`, or the only one that holds a chat."""
    image: str | None = None
    """A row's image or list of images, as a template such as "{file}". By default the column `images` or `image`."""
    image_folder: str | None = None
    """Where relative paths of images start. By default the folder of the data file."""
    fetch_images: bool = False
    """Whether to download the images that the data gives as http or https URLs."""
    ignore_columns: tuple[str, ...] = ()
    """Columns to read as if they were not there, such as `images` or a `label` that is no verdict on the reply."""
    chat_template: str | None = None
    """`chatml`, `alpaca`, another model's id or folder, a Jinja string or file, the name of one of the tokenizer's
    templates, or `none` to join prompt and completion as they are. By default the tokenizer's."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Options for the chat template, such as `reasoning_effort: high`. A column of that name overrides them per row."""
    join: Literal["text", "tokens"] = "text"
    """Without a chat template: `tokens` tokenises prompt and reply each alone, with no separator and no EOS."""
    shifted_labels: bool = False
    """Whether each label of a `tokenized` row is the token after its position, as in Automodel's datasets."""
    train_on: Literal["replies", "last_reply", "each_reply", "completion", "all"] = "replies"
    """Which tokens of a chat are labelled. `each_reply` makes a sample of the chat up to each reply, which trains
    reasoning that the template drops from earlier turns. `completion` labels the completion of a `prompt_completion`
    row, and every token of any other chat."""
    parse_special_tokens: bool | None = None
    """Whether a special token spelled in the data becomes that token. By default only in `text` documents."""
    max_length: int = Field(2048, ge=2)
    """Tokens per sample. A longer document is split. Any other row is cut, and dropped if no label is left."""
    limit: PositiveInt | None = None
    """Read only this many rows, from the start."""
    skip_broken_rows: bool = False
    """Count rows that cannot be used, instead of stopping at the first."""
    shuffle: bool = True
    """A new order in every epoch. `false` keeps the file's order."""
    weight: PositiveFloat | None = None
    """This dataset's share of a mix, relative to the other weights. By default its size."""
    validation_share: float = Field(0, ge=0, lt=1)
    """The share of rows to hold out for validation. They are drawn with `seed`."""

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
        known = set(cls.by_key())
        known -= {key for key in _FILE_KEYS if keys.get(key) is not None}  # The target is what opens files.
        if keys.get("streaming") or "arguments" not in keys:  # In a saved config, false is only our default.
            known.remove("streaming")
        others = {key: value for key, value in keys.items() if key not in known}
        own = {key: value for key, value in keys.items() if key in known}
        return {"path": "", **own, "arguments": keys.get("arguments", {}) | others}

    @field_validator("encoding")
    @classmethod
    def _is_an_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode(codecs.lookup(name or "utf-8").name)  # Some codecs, such as zlib, are not for text.
        except (LookupError, ValueError):
            raise ValueError(f"{name!r} is no text encoding. Use a name such as utf-8, cp1250 or shift_jis") from None
        return name

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if self.target is None and not self.path:
            raise ValueError("has an empty path. Name a file, glob, folder or hub id")
        if self.target is None and self.arguments:
            raise ValueError("has arguments, but no _target_ to call with them")
        if self.shuffle_seed is not None and not ROW_SLICE.fullmatch(self.split or ""):
            raise ValueError(
                "shuffle_seed needs a slice of rows in split, such as train[:1000]. The order follows seed"
            )
        return self

    @model_validator(mode="after")
    def _refuse_unused_templates(self) -> Self:
        if conflict := _format_conflict(dict(self)):
            raise ValueError(conflict)
        return self


def _format_conflict(keys: Mapping[str, Any]) -> str | None:
    given, name = [key for key in _FORMATS_THAT_USE if keys.get(key) is not None], keys.get("format", "auto")
    if "text" in given and given[0] != "text":
        return f"sets both text and {given[0]}. Keep text for documents, or {given[0]} for replies"
    if "messages" in given and given[0] != "messages":
        return f"sets both messages and {given[0]}. Keep messages for a column of chats, or else {given[0]}"
    if unused := [key for key in given if name not in _FORMATS_THAT_USE[key]]:
        return f"sets {unused[0]}, which format {name} does not use. Remove one of the two"
    return None


def with_inherited_keys(own: dict[str, Any], train: tuple[DatasetConfig, ...]) -> dict[str, Any]:
    """A validation section, with the training data's value for each key on how to read that it leaves out.

    Of a mix, the datasets with the same path count, or else all. They pass on the keys that they agree on.
    """
    same_path = [dataset for dataset in train if dataset.path and dataset.path == own.get("path")]
    first, *others = same_path or train
    keys = [*INHERITED_KEYS, *(("name", "revision", "streaming") if same_path else ())]
    agreed = {key: getattr(first, key) for key in keys if all(getattr(it, key) == getattr(first, key) for it in others)}
    left_out = set((*_FILE_KEYS, "streaming") if own.get("_target_") else ())
    if not agreed.keys() >= set(FORMAT_KEYS) or _format_conflict(agreed | own):
        left_out.update(FORMAT_KEYS)
    if own.get("text") is not None or own.get("format") in ("text", "tokenized", "megatron"):
        left_out.add("system")
    if own.get("chat_template") == "none":
        left_out.add("chat_template_kwargs")
    return {key: value for key, value in agreed.items() if key not in left_out} | own


class PackedSequenceConfig(Section):
    packed_sequence_size: NonNegativeInt = 0
    """Tokens per pack. Above 0, a batch is counted in packs instead of samples."""

    @field_validator("packed_sequence_size")
    @classmethod
    def _hold_a_label(cls, size: int) -> int:
        if size == 1:
            raise ValueError("is a number of tokens, and one token holds no label. Use 0 for no packing, or 2048")
        return size


def literal(text: object) -> str:
    """As a template over the columns."""
    return str(text).replace("{", "{{").replace("}", "}}")
