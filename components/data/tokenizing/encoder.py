"""Text to token ids, and spans of characters to spans of tokens."""

import hashlib
import json
import re
from bisect import bisect_left, bisect_right
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from tokenizers import AddedToken, Tokenizer, models
from transformers import PreTrainedTokenizerBase

from meshtune.components.data.sample import common_prefix
from meshtune.components.data.tokenizing.replies import Rendering

Span = tuple[int, int]
# Stands in for a special token before a piece of text, so that the piece is not encoded as the start of a text.
_ANCHOR = "\U0010fffd\U0010fffc\U0010fffd"
# A longer text is tokenised a window at a time, since the tokenizer takes about 200 bytes for each character.
_WINDOW = 100_000
# Tokens this far from a window's edge do not depend on what lies beyond it.
_MARGIN = 1000
# Replies carry their reasoning between these, and mean the tokens.
_REASONING_TAGS = ("<think>", "</think>")
NEW_TOKENS = "meshtune_new_tokens"
"""A setting of the tokenizer, so that it is exported: the special tokens that were added for the data to use."""


class Encoded(NamedTuple):
    ids: list[int]
    spans: list[Span]
    """The tokens to train on."""


def tokenizer_digest(tokenizer: PreTrainedTokenizerBase) -> str:
    """A digest of all that decides the tokenizer's output, and of nothing else, such as where it was loaded from."""
    # Encoding also resets the back end's padding and truncation, which earlier calls leave behind.
    sample = tokenizer("A sample,\n\tÀ 12 \u4e2d.")["input_ids"]
    if _has_offsets(tokenizer):
        rules = tokenizer.backend_tokenizer.to_str()
    else:
        rules = repr([type(tokenizer).__name__, sorted(tokenizer.get_vocab().items()), tokenizer.added_tokens_decoder])
    roles = tokenizer.special_tokens_map, tokenizer.init_kwargs.get(NEW_TOKENS)
    return hashlib.sha256(json.dumps([rules, sample, roles], default=str).encode()).hexdigest()


def tokens_of_the_data(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    """Those that this run or an earlier one has added, unless they have a role. Though special, they are text."""
    new = {*tokenizer.init_kwargs.get(NEW_TOKENS, ())} - {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token}
    return {token.content: index for index, token in tokenizer.added_tokens_decoder.items() if token.content in new}


def plain_prefix(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What the tokenizer puts before a plain text: BOS, or nothing."""
    bare, whole = (tokenizer("a", add_special_tokens=special)["input_ids"] for special in (False, True))
    return whole[: whole.index(bare[0])] if bare and bare[0] in whole else []


def _has_offsets(tokenizer: PreTrainedTokenizerBase) -> bool:
    return getattr(tokenizer, "is_fast", False)


def _in_windows(backend: Tokenizer, text: str) -> list[int] | None:
    """A long text's ids, from overlapping windows. None if it is short, or if two windows disagree where they meet."""
    # Where two BPE encodings agree on a stretch they can be joined. Other models weigh a whole word, however long.
    if len(text) <= 4 * _WINDOW or not isinstance(backend.model, models.BPE):
        return None
    ids: list[int] = []
    seam: list[tuple[int, int]] = []
    start = 0
    while True:
        window = backend.encode(text[start : start + 2 * _WINDOW], add_special_tokens=False)
        tokens = [(start + left, index) for (left, _), index in zip(window.offsets, window.ids, strict=True)]
        first = bisect_left(tokens, seam[0][0], key=itemgetter(0)) if seam else 0
        if tokens[first : first + len(seam)] != seam:
            return None
        if start + 2 * _WINDOW >= len(text):
            return ids + window.ids[first:]
        if len(tokens) - first < 4 * _MARGIN:
            return None
        # Several tokens may share a character. The seam starts at the first of them.
        last = bisect_left(tokens, tokens[-2 * _MARGIN][0], key=itemgetter(0))
        ids += window.ids[first:last]
        start, seam = tokens[-3 * _MARGIN][0], tokens[last:-_MARGIN]


class TextEncoder:
    """Adds no special token by itself. A token that overlaps a span, even in part, belongs to it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self.added_tokens: dict[str, int] = {token.content: index for index, token in added.items()}
        self.special_tokens: dict[str, int] = {token.content: index for index, token in added.items() if token.special}
        self._swallows_space = {index for index, token in added.items() if token.rstrip}
        self.prefix = plain_prefix(tokenizer)
        self._backend = None
        if _has_offsets(tokenizer):
            self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
            self._backend.no_padding()
            self._backend.no_truncation()
            self._backend.post_processor = None  # It may trim white space off the offsets.
            self._backend.add_tokens([AddedToken(_ANCHOR, normalized=False)])

    @property
    def can_keep_literals(self) -> bool:
        return self._backend is not None

    def markers(self, chat_template: object) -> re.Pattern[str]:
        """The special tokens that stay text where the data spells them."""
        # The data means the tokens that were added for it, unless they would open or end a turn.
        new = tokens_of_the_data(self._tokenizer)
        meant = {*_REASONING_TAGS, *(token for token in new if token not in str(chat_template or ""))}
        spellings = sorted(self.special_tokens.keys() - meant, key=len, reverse=True)
        return re.compile("|".join(re.escape(text) for text in spellings if text.strip()) or "(?!)")

    def beginning(self, rendering: Rendering, max_length: int) -> Rendering:
        """As much of `rendering` as decides its first `max_length` tokens."""
        size = max(_WINDOW, 8 * max_length)
        while size < len(rendering.text):
            head = Rendering(rendering.text[:size], literals=[place for place in rendering.literals if place < size])
            if len(self.encode([head])[0].ids) >= max_length + _MARGIN:
                # Of the replies beyond it, one empty span is left, to show that there were some.
                spans = dict.fromkeys((min(start, size), min(end, size)) for start, end in rendering.spans)
                return replace(rendering, text=head.text, literals=head.literals, spans=list(spans))
            size *= 2
        return rendering

    def encode(self, renderings: list[Rendering]) -> list[Encoded]:
        if self._backend is None:
            return [self._encode_without_offsets(rendering) for rendering in renderings]
        windowed = [
            None if item.spans or item.literals else _in_windows(self._backend, item.text) for item in renderings
        ]
        whole = [rendering.text for rendering, ids in zip(renderings, windowed, strict=True) if ids is None]
        encodings = iter(self._backend.encode_batch(whole, add_special_tokens=False))
        results = []
        for rendering, known in zip(renderings, windowed, strict=True):
            if known is not None:
                results.append(Encoded(known, []))
                continue
            encoding = next(encodings)
            ids, offsets = encoding.ids, encoding.offsets if rendering.spans or rendering.literals else []
            if rendering.literals:
                ids, offsets = self._spell_out_literals(self._backend, rendering, ids, offsets)
            results.append(Encoded(ids, [self._tokens_of(span, ids, offsets) for span in rendering.spans]))
        return results

    def _tokens_of(self, span: Span, ids: list[int], offsets: list[Span]) -> Span:
        first = bisect_right(offsets, span[0], key=itemgetter(1))
        # A header token that swallowed the reply's leading white space is still a header.
        if first < len(ids) and ids[first] in self._swallows_space and offsets[first][0] < span[0]:
            first += 1
        return first, bisect_left(offsets, span[1], key=itemgetter(0))

    def _spell_out_literals(
        self, backend: Tokenizer, rendering: Rendering, ids: list[int], offsets: list[Span]
    ) -> tuple[list[int], list[Span]]:
        """Encodes the text between the template's special tokens again, this time as nothing but text."""
        special, literals = set(self.special_tokens.values()), rendering.literals

        def is_genuine(token: tuple[int, Span]) -> bool:
            index, (start, end) = token
            return index in special and bisect_left(literals, start) == bisect_left(literals, end)

        tokens: list[tuple[int, Span]] = []
        backend.encode_special_tokens = True
        for genuine, group in groupby(zip(ids, offsets, strict=True), key=is_genuine):
            run = list(group)
            if not genuine and any(index in special for index, _ in run):
                start = tokens[-1][1][1] if tokens else 0
                anchor = _ANCHOR if tokens else ""
                again = backend.encode(anchor + rendering.text[start : run[-1][1][1]], add_special_tokens=False)
                shift = start - len(anchor)
                shifted = [(left + shift, right + shift) for left, right in again.offsets]
                run = list(zip(again.ids, shifted, strict=True))[bool(anchor) :]
            tokens += run
        backend.encode_special_tokens = False
        return [index for index, _ in tokens], [span for _, span in tokens]

    def _encode_without_offsets(self, rendering: Rendering) -> Encoded:
        ids = self._ids(rendering.text)

        def tokens_before(position: int) -> int:
            return common_prefix(np.array(self._ids(rendering.text[:position])), np.array(ids))

        return Encoded(ids, [(tokens_before(start), tokens_before(end)) for start, end in rendering.spans])

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
