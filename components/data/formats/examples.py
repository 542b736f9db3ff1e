"""The things that a row can mean. Every format is converted to one of them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from meshtune.components.data.sample import Sample

Message = dict[str, Any]
"""`role` and `content`, always text. Optionally `reasoning_content`, `tool_calls`, and the keys of a tool result."""
IMAGE = "\U0010fffb\U0010fffa\U0010fffb"
"""Stands in a message's text where an image goes. It reads the same backwards."""
ImageSource = str | bytes
"""A path, a URL, or a file's bytes."""


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    untrained: frozenset[int] = frozenset()
    """The positions of replies that are only context."""
    tools: list[dict[str, Any]] | None = None
    separator: str | None = None
    """What stands between prompt and reply without a chat template. None if the chat needs a template."""
    options: dict[str, Any] = field(default_factory=dict)
    """The row's own `chat_template_kwargs`."""
    has_completion: bool = False
    """Whether the row says where its prompt ends."""
    notes: frozenset[str] = frozenset()
    """What the user should know about this row, each as the end of the sentence "3 rows ..."."""
    images: tuple[ImageSource | None, ...] = ()
    """One for each `IMAGE`. It is None until the row's column has filled it in."""
    folder: Path | None = None
    """Where their paths start, if not in the working directory."""
    image_column: str = ""
    """For messages: the column that was taken for images because of its name."""

    @property
    def replies(self) -> list[int]:
        """The positions of the assistant's turns."""
        return [turn for turn, message in enumerate(self.messages) if message["role"] == "assistant"]

    @property
    def trained(self) -> list[int]:
        return [turn for turn in self.replies if turn not in self.untrained]


@dataclass(frozen=True)
class Document:
    text: str
    reply_start: int | None = None
    """Where the reply starts in a text that holds its prompt too. None if all of it is trained."""


Example = Chat | Document | Sample


class Pair(NamedTuple):
    """Two examples of one kind, each whole, with the same prompt."""

    chosen: Example
    rejected: Example
