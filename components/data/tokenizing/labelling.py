"""Examples to tokens and labels."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from meshtune.components.config.dataset import DatasetConfig
from meshtune.components.data.formats.examples import Chat, Document
from meshtune.components.data.formats.tool_calls import parse_tools
from meshtune.components.data.reading.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BrokenRow, excerpt
from meshtune.components.data.sample import IGNORE_INDEX, Image, Sample, common_prefix
from meshtune.components.data.tokenizing.chat_template import ChatTemplate, Templates, choose_template
from meshtune.components.data.tokenizing.encoder import Encoded, TextEncoder
from meshtune.components.data.tokenizing.placeholders import Placeholders
from meshtune.components.data.tokenizing.replies import Rendering, ReplyFinder
from meshtune.components.errors import UserError


class Draft(NamedTuple):
    """An example as text, waiting to be tokenised with others."""

    rendering: Rendering
    plain: bool
    """Whether BOS and EOS are still to be added, as no chat template did."""
    label_all: bool
    reply: Rendering | None = None
    """Under `join: tokens`, the reply. `rendering` is then the prompt alone."""
    is_document: bool = False
    images: tuple[Image, ...] = ()
    """With their places in the text."""


class Labeller:
    def __init__(
        self,
        config: DatasetConfig,
        section: str,
        tokenizer: PreTrainedTokenizerBase,
        chat_template: Templates | None,
        prompts: bool = False,
        placeholders: Placeholders | None = None,
        has_images: bool = False,
    ) -> None:
        """With `prompts`, chats have no last reply, and their samples end where it would start.

        With `has_images`, chats without an image are written and labelled like those with one.
        """
        self._placeholders, self._has_images = placeholders, has_images
        self._config, self._section, self._prompts = config, section, prompts
        self._tokenizer, self._chat_template = tokenizer, chat_template
        self._encoder = TextEncoder(tokenizer)
        self._special = self._encoder.markers(chat_template)
        self.stop_token_ids: set[int] = set()
        self.used_chat_template = False
        self._finder = lru_cache(maxsize=32)(self._new_finder)

    def draft(self, example: Chat | Document) -> Draft:
        """Does all that can fail for one row, so that `finish` can work on many."""
        if isinstance(example, Chat) and example.images and self._placeholders:
            self._placeholders.require(example.image_column)  # Or a text model's template would be blamed.
        if isinstance(example, Document):
            parse = self._config.parse_special_tokens is not False
            rendering, is_whole = self._plain(example.text, parse), example.reply_start is None
            rendering.spans += [] if example.reply_start is None else [(example.reply_start, len(example.text))]
            draft = Draft(rendering, plain=True, label_all=is_whole, is_document=is_whole)
        elif self._chat_template is None:
            draft = self._join(example)
        else:
            draft = Draft(self._render(example), plain=False, label_all=self._labels_all(example))
        self._check(draft.rendering)
        if isinstance(example, Chat) and example.images:
            assert self._placeholders is not None
            rendering, images = self._placeholders.expand(example, draft.rendering, draft.plain)
            draft = draft._replace(rendering=rendering, images=images)
        if draft.reply is not None:
            self._check(draft.reply)
        return draft

    def drafts(self, examples: list[Chat | Document]) -> list[Draft]:
        """Of a row's example, its pair or each of its replies, and no longer than `max_length` needs."""
        if self._config.train_on == "each_reply" and isinstance(examples[0], Chat) and self._chat_template:
            return list(self._of_each_reply(examples[0]))
        drafts = list(map(self.draft, examples))
        start = min((start for draft in drafts for start, _ in draft.rendering.spans[:1]), default=0)
        if len({draft.rendering.text[:start] for draft in drafts}) > 1:
            raise BrokenRow(
                "chosen and rejected differ before their first labelled token, as the chat template writes them. "
                f"Set {self._section}.chat_template to one that suits this data, and leave {self._section}.train_on out"
            )
        return [self._shortened(draft, self._config.max_length) for draft in drafts]

    def _of_each_reply(self, chat: Chat) -> Iterator[Draft]:
        for turn in chat.trained or [len(chat.messages) - 1]:
            whole = self.draft(replace(chat, messages=chat.messages[: turn + 1]))
            yield (draft := self._shortened(whole, self._config.max_length))
            if any(start >= len(draft.rendering.text) for start, _ in whole.rendering.spans):
                return  # It starts far beyond `max_length`, and so do all later ones.

    def _labels_all(self, chat: Chat) -> bool:
        return self._config.train_on == "all" or (self._config.train_on == "completion" and not chat.has_completion)

    def _shortened(self, draft: Draft, max_length: int) -> Draft:
        """Without the text that lies far beyond `max_length` tokens. A document is split instead, and stays whole."""
        if draft.is_document or draft.images:
            return draft
        reply = draft.reply and self._encoder.beginning(draft.reply, max_length)
        return draft._replace(rendering=self._encoder.beginning(draft.rendering, max_length), reply=reply)

    def finish(self, drafts: list[Draft]) -> list[Sample]:
        encoded = self._encoder.encode(list(map(_with_spans_of_images, drafts)))
        replies = iter(self._encoder.encode([draft.reply for draft in drafts if draft.reply is not None]))
        return [
            self._label(draft, tokens, None if draft.reply is None else next(replies).ids)
            for draft, tokens in zip(drafts, encoded, strict=True)
        ]

    def _new_finder(self, source: str, options: str) -> ReplyFinder:
        """Options can change how a template opens and closes a reply, so each set of them is probed anew."""
        template = ChatTemplate(source, self._tokenizer, f"{self._section}.chat_template", json.loads(options))
        literal = None if self._config.parse_special_tokens else self._special
        return ReplyFinder(template, self._encoder.added_tokens, literal)

    def _render(self, chat: Chat) -> Rendering:
        if not (chat.replies or self._prompts) and not self._labels_all(chat):
            raise BrokenRow("the chat has no assistant turn to train on")
        options = self._config.chat_template_kwargs | chat.options
        tools = chat.tools or parse_tools(options.get("tools"))
        chat = replace(chat, tools=tools, options={key: value for key, value in chat.options.items() if key != "tools"})
        options.pop("tools", None)
        assert self._chat_template is not None
        source = choose_template(self._chat_template, bool(tools), f"{self._section}.chat_template")
        finder = self._finder(source, json.dumps(options, default=str))
        trained = chat.trained[-1:] if self._config.train_on in ("last_reply", "each_reply") else chat.trained
        history = len(chat.messages) - 1 if self._config.train_on == "each_reply" else 0
        rendering = finder.render_prompt(chat) if self._prompts else finder.render(chat, set(trained), history)
        if self._has_images or chat.images:  # Text keeps the labels that runs under way were started with.
            finder.label_opening_spaces(rendering)
        for option in options:
            if option not in source:
                rendering.notes.add(f"get the option {excerpt(option)}, which the chat template does not read")
        self.used_chat_template = True
        for stop in rendering.stops:
            if stop in self._encoder.added_tokens:
                self.stop_token_ids.add(self._encoder.added_tokens[stop])
            else:
                rendering.notes.add(
                    f"end a reply with {stop}, which is not one token of this tokenizer, so generation will not stop "
                    f"there. Use a {self._section}.chat_template that ends replies with {{{{ eos_token }}}}"
                )
        return rendering

    def _join(self, chat: Chat) -> Draft:
        if chat.separator is None or chat.tools or chat.options or self._config.chat_template_kwargs:
            raise UserError(
                f"{self._config.origin} has chats, tools or chat_template_kwargs, but no chat template to render them. "
                f"Set {self._section}.chat_template to chatml, an instruction-tuned model's id, or a Jinja file."
            )
        *system, prompt, reply = [message["content"] for message in chat.messages] + [""] * self._prompts
        context = "".join(text if text[-1].isspace() else f"{text}\n\n" for text in system) + prompt
        parse, label_all = bool(self._config.parse_special_tokens), self._labels_all(chat)
        if self._config.join == "tokens":
            return Draft(self._plain(context, parse), True, label_all, reply=self._plain(reply, parse))
        # A space belongs to the word after it, as tokenizers see it. A line break belongs to the prompt.
        start = len(context) + len(chat.separator.rstrip(" "))
        rendering = self._plain((context + chat.separator + reply)[: start if self._prompts else None], parse)
        rendering.spans.append((start, len(rendering.text)))
        return Draft(rendering, True, label_all)

    def _plain(self, text: str, parse_special_tokens: bool) -> Rendering:
        if self._tokenizer.eos_token_id is None:
            raise UserError("The tokenizer has no EOS token to end a sample with. Name one in model.eos_token.")
        self.stop_token_ids.add(self._tokenizer.eos_token_id)
        rendering = Rendering(text)
        if not parse_special_tokens:
            rendering.literals = [token.start() for token in self._special.finditer(text)]
        elif self._config.parse_special_tokens is None and self._special.search(text):
            rendering.notes.add(
                f"spell special tokens, which become those tokens ({self._section}.parse_special_tokens: false keeps "
                "them as text)"
            )
        return rendering

    def _check(self, rendering: Rendering) -> None:
        text, key = rendering.text, f"{self._section}.parse_special_tokens"
        if len(text) > MAX_ROW_CHARACTERS:
            raise BrokenRow(TOO_LARGE)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            near = excerpt(text[max(error.start - 15, 0) : error.end + 15])
            raise BrokenRow(f"the text is not valid Unicode near {near}. Save the whole file as UTF-8") from None
        if rendering.literals and not self._encoder.can_keep_literals:
            raise BrokenRow(f"the text spells a special token, which this tokenizer cannot keep as text. Set {key}")
        if rendering.literals and self._config.parse_special_tokens is None:
            rendering.notes.add(f"spell special tokens, which are kept as text ({key}: true makes them tokens)")

    def _label(self, draft: Draft, encoded: Encoded, reply: list[int] | None) -> Sample:
        ids, spans = encoded
        spans, places = spans[: len(draft.rendering.spans)], spans[len(draft.rendering.spans) :]
        # Text that was rendered beforehand brings its own BOS and EOS. A processor adds the BOS that a template lacks.
        prefix = self._encoder.prefix if draft.plain or draft.images or self._has_images else []
        prefix = [] if ids[: len(prefix)] == prefix else prefix
        if draft.plain:
            eos = [self._tokenizer.eos_token_id]
            if reply is None:
                starts, tail = [start for start, _ in spans], [] if ids[-1:] == eos else eos
            else:
                starts, tail = [len(ids)], reply
            ids = prefix + ids + ([] if self._prompts else tail)
            spans = [(len(prefix) + start, len(ids)) for start in starts]
        elif prefix:
            ids, spans = prefix + ids, [(len(prefix) + start, len(prefix) + end) for start, end in spans]
        input_ids = np.array(ids, dtype=np.int64)
        labels = np.full(len(ids), IGNORE_INDEX, dtype=np.int64)
        for start, end in [] if self._prompts else [(0, len(ids))] if draft.label_all else spans:
            labels[start:end] = input_ids[start:end]
        images = tuple(
            replace(image, start=len(prefix) + start, stop=len(prefix) + stop)
            for image, (start, stop) in zip(draft.images, places, strict=True)
        )
        for image in images:
            labels[image.start : image.stop] = IGNORE_INDEX
        return Sample(input_ids, labels, images=images)


def _with_spans_of_images(draft: Draft) -> Rendering:
    """They follow those of the replies, so that the encoder also finds the images' tokens."""
    places = [(image.start, image.stop) for image in draft.images]
    return replace(draft.rendering, spans=draft.rendering.spans + places) if places else draft.rendering


def align_replies(pair: list[Sample]) -> None:
    """Labels both replies from the same place on, so that all before it is the same tokens.

    A reply's first token may merge with the prompt's last, or a template may put more before one reply than the other.
    """
    starts = [int(np.argmax(sample.labels != IGNORE_INDEX)) for sample in pair]
    shared = common_prefix(*(sample.input_ids[: min(starts)] for sample in pair))
    for sample, start in zip(pair, starts, strict=True):
        sample.labels[shared:start] = sample.input_ids[shared:start]
