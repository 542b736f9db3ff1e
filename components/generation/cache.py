"""The keys and values of a batch of replies, and attention over them. Nothing that replies share is copied for each.

There are three levels: what all prompts start with, the rest of each prompt, and each reply. Every level is one matmul.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from meshtune.components.model.attention.options import Options
from meshtune.components.model.forward_context import on_device

Levels = list[Tensor]
"""Keys or values, as [heads, tokens, size], [prompts, heads, tokens, size] and [replies, heads, tokens, size]."""


class KeyValueCache:
    def __init__(
        self, paths: Sequence[NDArray[np.int64]], prompt_of: NDArray[np.int64], new_tokens: int, device: torch.device
    ) -> None:
        """`paths` say where each prompt's tokens are in the first pass. `prompt_of` is each reply's, in order."""
        self._device, self._new_tokens, self._prompt_of = device, new_tokens, prompt_of
        self._member_of = np.arange(len(prompt_of)) - np.searchsorted(prompt_of, prompt_of)
        self._lengths = np.array([len(path) for path in paths])
        padded = np.stack([np.pad(path, (0, self._lengths.max() - len(path)), constant_values=-1) for path in paths])
        common = int(np.cumprod((padded == padded[0]).all(0)).sum())
        self._gathered = on_device(padded[0, :common], device), on_device(padded[:, common:].clip(0), device)
        self._prompt_width = padded.shape[1]
        self._layers: list[tuple[Levels, Levels]] = []
        self._written = 0

    @property
    def positions(self) -> NDArray[np.int64]:
        """Of each reply's newest token."""
        return self._lengths[self._prompt_of] + self._written - 1

    def fill(self, _query: Tensor, key: Tensor, value: Tensor, _options: Options) -> None:
        """In the pass over the prompts."""

        def levels(states: Tensor) -> Levels:
            common, of_prompts = (states[0][:, tokens] for tokens in self._gathered)
            own = states.new_empty(len(self._prompt_of), states.shape[1], self._new_tokens, states.shape[3])
            return [common, of_prompts.transpose(0, 1).contiguous(), own]

        self._layers.append((levels(key), levels(value)))

    def advance(self, goes_on: NDArray[np.bool_]) -> NDArray[np.int64]:
        """Drops the replies that have ended, for a pass with one more token of each other. Returns their new order."""
        replies = self._compact(2, goes_on)
        self._prompt_of, self._member_of = self._prompt_of[replies], self._member_of[replies]
        prompts = self._compact(1, np.isin(np.arange(len(self._lengths)), self._prompt_of))
        sorter = np.argsort(prompts)
        self._prompt_of = sorter[np.searchsorted(prompts, self._prompt_of, sorter=sorter)]
        self._lengths = self._lengths[prompts]
        self._slots = on_device(self._prompt_of, self._device), slice(None), on_device(self._member_of, self._device)
        self._written += 1
        self._remaining = iter(self._layers)
        self._masks: dict[int | None, Tensor] = {}
        return replies

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        """In a pass with one token of each reply. Layers ask in the order in which they filled the cache."""
        keys, values = next(self._remaining)
        for levels, states in ((keys, key), (values, value)):
            levels[2][:, :, self._written - 1] = states[0].transpose(0, 1)
        keys, values = ([*levels[:2], levels[2][:, :, : self._written]] for levels in (keys, values))
        query = (query[0] * options.scale).transpose(0, 1).unflatten(1, (key.shape[1], -1))
        scores = torch.cat(self._products([query] * 3, [level.mT for level in keys]), -1).float()
        if options.cap is not None:
            scores = (scores / options.cap).tanh() * options.cap
        scores += self._mask(options.window)
        if options.sinks is not None:
            scores = torch.cat([scores, options.sinks.view(key.shape[1], -1, 1).expand(*scores.shape[:-1], 1)], -1)
        lengths = [level.shape[-2] for level in keys]
        weights = scores.softmax(-1)[..., : sum(lengths)].to(query.dtype).split(lengths, -1)
        common, of_prompts, own = self._products(weights, values)
        return (own + of_prompts + common).flatten(1, 2)[None]

    def _products(self, lefts: Sequence[Tensor], levels: Levels) -> list[Tensor]:
        """Each left side is [replies, key heads, query heads per key head, any], and so is each product."""
        replies, heads, group, _ = lefts[0].shape
        common = (lefts[0].transpose(0, 1).flatten(1, 2) @ levels[0]).unflatten(1, (replies, group)).transpose(0, 1)
        members = int(self._member_of.max()) + 1
        by_prompt = lefts[1].new_zeros(len(self._lengths), heads, members, group, lefts[1].shape[-1])
        by_prompt[self._slots] = lefts[1]
        of_prompts = (by_prompt.flatten(2, 3) @ levels[1]).unflatten(2, (members, group))[self._slots]
        return [common, of_prompts, lefts[2] @ levels[2]]

    def _mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            lengths, in_prompt = self._lengths[self._prompt_of, None], np.arange(self._prompt_width)
            # Padding is taken to lie ahead.
            places = np.hstack([np.where(in_prompt < lengths, in_prompt, np.inf), lengths + np.arange(self._written)])
            distances = self.positions[:, None] - places
            mask = np.where((distances >= 0) & (distances < (window or np.inf)), np.float32(0), np.float32(-np.inf))
            self._masks[window] = on_device(mask, self._device)[:, None, None]
        return self._masks[window]

    def _compact(self, level: int, stays: NDArray[np.bool_]) -> NDArray[np.int64]:
        """The last rows move into the gaps, so that the work grows with what has ended and not with what is left."""
        count = int(stays.sum())
        order, gaps, movers = np.arange(count), np.flatnonzero(~stays[:count]), count + np.flatnonzero(stays[count:])
        order[gaps] = movers
        if count < len(stays):
            to, source = on_device(gaps, self._device), on_device(movers, self._device)
            tokens = slice(self._written if level == 2 else None)
            for levels in (levels for layer in self._layers for levels in layer):
                levels[level][to, :, tokens] = levels[level][source, :, tokens]
                levels[level] = levels[level][:count]
        return order
