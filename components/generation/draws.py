"""From logits to tokens. Each reply has a random stream of its own, so what it is batched with does not matter."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from meshtune.components.errors import RunError
from meshtune.components.generation.requests import Decoding, Reply, Request
from meshtune.components.model.forward_context import on_device


class Draws:
    """The replies of one batch, as they grow."""

    def __init__(self, requests: Sequence[Request], decoding: Decoding) -> None:
        self._decoding, self._limits = decoding, np.array([request.limit for request in requests])
        self._streams = [np.random.default_rng(request.key) for request in requests if decoding.temperature]
        self._ids = np.zeros((len(requests), self._limits.max()), np.int64)
        self._log_probs, self._entropies = np.zeros(self._ids.shape), np.zeros(len(requests))
        self._lengths = np.zeros(len(requests), np.int64)

    def extend(self, rows: NDArray[np.int64], logits: Tensor) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """The next token of each of these replies, and whether it goes on after that."""
        places = rows, self._lengths[rows]
        if self._decoding.temperature:
            side = math.isqrt(logits.shape[1] - 1) + 1
            noise = np.stack([self._streams[row].standard_exponential((2, side)) for row in rows.tolist()])
            found = draw(logits, on_device(noise.astype(np.float32).clip(1e-30), logits.device), self._decoding)
            self._ids[places], self._log_probs[places], entropies = (
                torch.stack([one.double() for one in found]).cpu().numpy()
            )
            if not np.isfinite(entropies).all():
                raise RunError("The model's logits are not finite, so it cannot sample. Try a lower optimizer.lr.")
            self._entropies[rows] += entropies
        else:
            self._ids[places] = logits.argmax(1).cpu().numpy()
        self._lengths[rows] += 1
        tokens = self._ids[places]
        return tokens, ~np.isin(tokens, self._decoding.stop_ids) & (self._lengths[rows] < self._limits[rows])

    def replies(self) -> list[Reply]:
        found = []
        for row, length in enumerate(self._lengths):
            ids, log_probs = self._ids[row, :length].tolist(), self._log_probs[row, :length].tolist()
            found.append(Reply(ids, ids[-1] not in self._decoding.stop_ids, log_probs, float(self._entropies[row])))
        return found


def draw(logits: Tensor, noise: Tensor, decoding: Decoding) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's token, its log-probability and the row's entropy, from [rows, 2, side] exponential numbers.

    The winner of p / noise is a draw from p. One race among blocks of tokens and one inside the winner take far fewer
    numbers than a race of all. Rounding changes a winner only in a near tie, but it would move a cumulative sum past
    many of a real vocabulary's rare tokens.
    """
    scores = (logits.float() - logits.amax(1, keepdim=True)).div_(decoding.temperature).clamp_(min=-1e4)
    weights = scores.exp()
    totals = weights.sum(1)
    entropies = totals.log() - torch.linalg.vecdot(weights, scores) / totals
    if decoding.top_p < 1:
        weights = weights * (weights >= _least_kept(weights, decoding.top_p * totals[:, None]))
    rows, side = torch.arange(len(logits), device=logits.device), noise.shape[2]
    blocks = pad(weights, (0, side * side - weights.shape[1])).view(-1, side, side)
    block = (blocks.sum(2) / noise[:, 0]).argmax(1)
    tokens = block * side + (blocks[rows, block] / noise[:, 1]).argmax(1)
    return tokens, scores[rows, tokens] - totals.log(), entropies


def _least_kept(weights: Tensor, needed: Tensor, count: int = 256) -> Tensor:
    """A few tokens nearly always have enough, and sorting all would cost more than the forward pass."""
    largest = weights.topk(min(count, weights.shape[1])).values
    is_short = largest.cumsum(1) < needed
    if count < weights.shape[1] and is_short[:, -1].any():
        return _least_kept(weights, needed, 16 * count)
    return largest.gather(1, is_short[:, :-1].sum(1, keepdim=True))
