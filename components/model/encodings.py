"""What a model's vision encoders make of each sample's images. Samples that have the same images share it."""

import copy
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map

from meshtune.components.data.sample import Image, tokens_of
from meshtune.components.model.patching.wrappers import replaced
from meshtune.components.model.tower import encoders

Images = tuple[Image, ...]
# More than there are cores, so that the system evens out a slow one. All their activations are held together.
_AT_ONCE, _MOST_TOKENS = 4, 256


class _Deferred(Exception):
    pass


class Encodings:
    def __init__(self, model: nn.Module) -> None:
        self._encoders = encoders(model)
        self._is_frozen = self._may_run_side_by_side = False
        self._encoded: dict[Any, Any] = {}
        self._earlier: dict[Any, Any] = {}

    def note_what_is_frozen(self, may_be_copied: bool) -> None:
        """`may_be_copied` says that the encoders run on the CPU, with weights that nothing gathers or converts."""
        self._is_frozen = not any(
            weight.requires_grad for part in self._encoders.values() for weight in part.parameters()
        )
        self._may_run_side_by_side = self._is_frozen and may_be_copied and torch.get_num_threads() > 1
        if self._may_run_side_by_side:
            # This also stops MKL from choosing its own number, which could otherwise change the bits in mid-run.
            torch.set_num_threads(torch.get_num_threads())

    def start_batch(self) -> None:
        """What is known decides how many threads an image gets, and so may change its bits after a resume."""
        if self._may_run_side_by_side:
            self._encoded = {}

    @contextmanager
    def of_a_micro_batch(self) -> Iterator[None]:
        """What encoders that never change make of an image may serve the next micro-batch too."""
        self._encoded, self._earlier = {}, self._encoded
        try:
            yield
        finally:
            self._earlier = {}
            self._encoded = self._encoded if self._is_frozen else {}

    @contextmanager
    def once(self, images: Images) -> Iterator[None]:
        """The key is all of a sample's images, because a processor may pad each to the largest."""
        calls: list[str] = []

        def encode(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            calls.append(name)
            if (key := (images, *calls)) not in self._encoded:
                self._encoded[key] = self._earlier[key] if key in self._earlier else forward(*args, **kwargs)
            return tree_map(lambda same: same, self._encoded[key])  # The model changes the container.

        with self._calling(encode):
            yield

    def encode_side_by_side(self, forwards: Mapping[Images, Callable[[], Any]]) -> None:
        """Ahead of `once`. Each of `forwards` runs the model on one sample.

        Threads that share an image wait for each other after every operation, and for the processor. Here they do not.
        """
        if not self._may_run_side_by_side:
            return
        known, threads = {key[0] for key in self._earlier}, torch.get_num_threads()
        new = sorted((one for one in forwards if one not in known and tokens_of(one) <= _MOST_TOKENS), key=tokens_of)
        for group in (new[start : start + _AT_ONCE] for start in range(0, len(new), _AT_ONCE)):
            share = max(1, threads // len(group))
            if len(group) == 1:
                continue  # `once` gives it all threads too, and needs no copy.
            if tokens_of(group[-1]) * threads > sum(map(tokens_of, group)) * share:
                continue  # Cores would stand idle while the largest finishes.
            try:
                with ThreadPoolExecutor(len(group), "encoder", torch.set_num_threads, (share,)) as pool:
                    started = dict(pair for images in group for pair in self._start(pool, images, forwards[images]))
            finally:
                torch.set_num_threads(threads)
            self._encoded |= {key: job.result() for key, job in started.items()}

    def _start(self, pool: Executor, images: Images, forward: Callable[[], Any]) -> Iterator[tuple[Any, Future[Any]]]:
        """The model's first call of an encoder goes to a copy, since a stock module may note things on itself."""
        calls = []

        def defer(name: str, _forward: Any, /, *args: Any, **kwargs: Any) -> None:
            calls.append((name, args, kwargs))
            raise _Deferred

        with self._calling(defer), suppress(_Deferred):
            forward()
        for name, args, kwargs in calls:
            weights = {id(weight): weight for weight in self._encoders[name].parameters()}
            encode = copy.deepcopy(self._encoders[name], weights).forward
            yield (images, name), pool.submit(torch.set_grad_enabled(torch.is_grad_enabled())(encode), *args, **kwargs)

    @contextmanager
    def _calling(self, caller: Callable[..., Any]) -> Iterator[None]:
        with ExitStack() as undo:
            for name, encoder in self._encoders.items():
                undo.enter_context(replaced(encoder, "forward", partial(caller, name, encoder.forward)))
            yield
