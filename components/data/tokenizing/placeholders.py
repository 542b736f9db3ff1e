"""Putting each image's tokens into a rendered chat. That is done on the text, as processors do, since tokens merge."""

import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from meshtune.components.config.dataset import DatasetConfig
from meshtune.components.data.formats.examples import IMAGE, Chat
from meshtune.components.data.formats.images import or_ignore
from meshtune.components.data.images import ImageProcessor, ImageSupport
from meshtune.components.data.pixels import BadImage
from meshtune.components.data.reading.rows import BrokenRow
from meshtune.components.data.sample import Image
from meshtune.components.data.tokenizing.image_files import ImageFiles
from meshtune.components.data.tokenizing.replies import Rendering
from meshtune.components.errors import UserError


class Placeholders:
    def __init__(self, support: ImageSupport, config: DatasetConfig, section: str) -> None:
        self._support, self._section = support, section
        self.files = ImageFiles(config, section)

    @cached_property
    def _outcome(self) -> ImageProcessor | str:
        try:
            return self._support.processor()
        except UserError as error:
            return str(error)

    @property
    def digest(self) -> str:
        return self._outcome if isinstance(self._outcome, str) else self._outcome.digest

    @property
    def is_possible(self) -> bool:
        return not isinstance(self._outcome, str)

    def require(self, column: str = "") -> ImageProcessor:
        if isinstance(self._outcome, str):
            cause = self._outcome[:1].upper() + self._outcome[1:]
            raise BrokenRow(f"there is an image. {cause}{or_ignore(column, self._section)}".rstrip("."))
        return self._outcome

    def expand(self, chat: Chat, rendering: Rendering, is_plain: bool) -> tuple[Rendering, tuple[Image, ...]]:
        """The images' `start` and `stop` count characters. In a plain text, no template has written placeholders."""
        processor, folder = self.require(), chat.folder or Path()
        count = sum(message["content"].count(IMAGE) for message in chat.messages)  # A chat may be cut at a reply.
        try:
            images = [self.files.read(source or "", folder) for source in chat.images[:count]]
            texts = processor.replacements(images) if images else ()
        except BadImage as fault:
            raise BrokenRow(str(fault)) from None
        if is_plain:
            texts = tuple(processor.placeholder.replace(processor.token, text) for text in texts)
        token = IMAGE if is_plain else processor.token
        places = [found.start() for found in re.finditer(re.escape(token), rendering.text)]
        places = [place for place in places if place not in rendering.literals]
        if len(places) != len(images):
            raise BrokenRow(
                f"the chat has {len(images)} image(s), but is written with {len(places)} of {processor.token}. "
                f"Use a {self._section}.chat_template that shows images, and no text that becomes that token"
            )

        # The markers that the template puts around the token belong to the image. White space may be the text's.
        before, _, after = ("", "", "") if is_plain else processor.placeholder.strip().partition(token)

        def moved(position: int) -> int:
            return position + sum(
                len(text) - len(token) for at, text in zip(places, texts, strict=True) if at < position
            )

        whole = rendering.text
        for place, text in reversed(list(zip(places, texts, strict=True))):
            whole = whole[:place] + text + whole[place + len(token) :]
        spans = [(moved(start), moved(end)) for start, end in rendering.spans]
        placed = [
            replace(
                image,
                start=moved(place) - len(before) * rendering.text.endswith(before, 0, place),
                stop=moved(end := place + len(token)) + len(after) * rendering.text.startswith(after, end),
            )
            for image, place in zip(images, places, strict=True)
        ]
        return replace(rendering, text=whole, spans=spans, literals=list(map(moved, rendering.literals))), tuple(placed)
