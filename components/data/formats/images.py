"""Where a row says that its images are, and where in its chat they go. No file is opened here."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from meshtune.components.config.tree import listed
from meshtune.components.data import dialects
from meshtune.components.data.formats.columns import ColumnTemplate, Record, is_empty
from meshtune.components.data.formats.examples import IMAGE, Chat, Example, ImageSource
from meshtune.components.data.reading.rows import BrokenRow, column_key, excerpt, parse_cell

_TAG = "<image>"
# LLaVA's data parts the tag from the text with a line break. A template that wants one writes its own.
_TAGS = re.compile(rf"{_TAG}\n?|\n{_TAG}\Z")


def source_of(value: Any) -> ImageSource | None:
    """Of a cell or a content part. None for a part that only marks the place."""
    while isinstance(value, dict):
        if isinstance(encoded := dialects.first_of(value, dialects.BASE64_KEYS), str) and encoded:
            return encoded if encoded.startswith("data:") else f"data:;base64,{encoded}"
        value = next((value[key] for key in dialects.IMAGE_SOURCE_KEYS if value.get(key)), None)
    if value is not None and not isinstance(value, str | bytes):
        raise BrokenRow(f"an image should be a file's path, a URL or bytes, but is {excerpt(value)}")
    return value.strip() if isinstance(value, str) else value


class Listed(NamedTuple):
    sources: list[ImageSource]
    column: str = ""
    """If it was found by its name."""


class ImageColumn:
    """The images that a row lists beside its turns."""

    def __init__(self, template: str | None, section: str) -> None:
        self._section = section
        self._template = None if template is None else ColumnTemplate(template, f"{section}.image")
        self._names: Collection[str] = dialects.IMAGE_COLUMNS

    def leave(self, used: Collection[str]) -> None:
        """A column that the format or a template takes as text is no image."""
        self._names = set(dialects.IMAGE_COLUMNS) - set(map(column_key, used))

    @property
    def columns(self) -> list[str]:
        return self._template.columns if self._template else list(self._names)

    def of(self, record: Record) -> Listed:
        if template := self._template:
            if template.source in record.cells:
                raise BrokenRow(f'{self._section}.image is a template. For the column, write "{{{template.source}}}"')
            cells = [record.require(column) for column in template.columns]
            if cells and all(map(is_empty, cells)):
                return Listed([])
            return Listed(_sources(cells[0] if template.only_column else template.fill(record)))
        filled = [name for name, cell in record.cells.items() if column_key(name) in self._names and not is_empty(cell)]
        if len(filled) > 1:
            raise BrokenRow(
                f"both {filled[0]!r} and {filled[1]!r} could hold the images. "
                f'Name one, as in {self._section}.image: "{{{filled[0]}}}"'
            )
        return Listed(_sources(record.cells[filled[0]]), filled[0]) if filled else Listed([])

    def placed(self, example: Example, listed: Listed) -> Chat:
        """At the parts that name no image, or else at the `<image>` tags, or else before the first user's text."""
        sources, column = listed
        if not isinstance(example, Chat):
            raise BrokenRow(
                f"the row has an image, which needs a prompt and a reply. Set {self._section}.prompt and "
                f"{self._section}.completion.{or_ignore(column, self._section)}"
            )
        if not example.images:
            example = _with_places(example, len(sources))
        if (places := example.images.count(None)) != len(sources):
            raise BrokenRow(f"the chat has {places} place(s) for an image, but the row lists {len(sources)} image(s)")
        waiting = iter(sources)
        images = tuple(next(waiting) if own is None else own for own in example.images)
        return replace(example, images=images, image_column=column)


def or_ignore(column: str, section: str) -> str:
    return f" If the column does not matter, set {section}.ignore_columns: [{column}]." if column else ""


def _sources(cell: Any) -> list[ImageSource]:
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(BrokenRow):  # A file's name may start so too.
            cell = parse_cell(cell, "the cell")
    items = [item for item in listed(cell) if not is_empty(item)]
    sources = [source for source in map(source_of, items) if source]
    if len(sources) < len(items):
        raise BrokenRow(f"an image should be a file's path, a URL or bytes, but the row has {excerpt(cell)}")
    return sources


def _with_places(chat: Chat, count: int) -> Chat:
    messages = [dict(message) for message in chat.messages]
    if not (asked := [message for message in messages if message["role"] == "user"]):
        raise BrokenRow("the row has an image, but no user's turn to show it in")
    if tags := sum(message["content"].count(_TAG) for message in asked):
        for message in asked:
            message["content"] = _TAGS.sub(IMAGE, message["content"])
    else:
        asked[0]["content"] = IMAGE * count + asked[0]["content"]
    return replace(chat, messages=messages, images=(None,) * (tags or count))


def without_pixels(cell: Any) -> Any:
    """What rewards and metrics keep of a cell. Paths stay."""
    if isinstance(cell, dict):
        return {key: without_pixels(item) for key, item in cell.items()}
    if isinstance(cell, list):
        return list(map(without_pixels, cell))
    return None if isinstance(cell, bytes) or (isinstance(cell, str) and cell.startswith("data:image/")) else cell
