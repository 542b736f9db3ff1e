"""Dropout and jitter that are the same on every layout. `draws.py` has the numbers, and this says what they are for.

A dropout module's forward is replaced, and its name is its site. Functions such as `F.dropout` and `uniform_` are met
by a torch function mode. Their site is the block that calls them, or else the decoder, and the call's number in it.
"""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from meshtune.components.data.batching.micro_batch import MicroBatch
from meshtune.components.model import draws
from meshtune.components.model.forward_context import ForwardContext, current_context, on_device
from meshtune.components.model.patching.last_block import last_mlp
from meshtune.components.model.patching.wrappers import called_by, run_inside
from meshtune.components.model.settings import dropout_settings
from meshtune.components.model.structure import blocks, kind_of, output_head
from meshtune.components.model.tower import decoder_name

logger = logging.getLogger(__name__)

_RANDOM = re.compile(
    r"^rand|dropout|^(bernoulli|binomial|cauchy|exponential|geometric|multinomial|normal|log_normal|poisson|rrelu"
    r"|uniform)_?$|gumbel|^_sample_|_standard_gamma|^scaled_dot_product_attention$"
)
_RANDOM_FUNCTIONS = {
    getattr(owner, name)
    for owner in (torch, Tensor, nn.functional)
    for name in dir(owner)
    if _RANDOM.search(name) and callable(getattr(owner, name))
}
_SOFTMAXES = {torch.softmax, Tensor.softmax, nn.functional.softmax}


class KeyedDropout:
    def __init__(self, model: Any, device: torch.device) -> None:
        """Takes the model while it is still whole."""
        self._model, self._device, self._last_mlp = model, device, last_mlp(model)
        self._settings = dropout_settings(model.config)
        self.seed: Sequence[int] = ()
        """The run's seed and the step."""
        self.unkeyed: set[str] = set()
        """The sources of randomness that this rank has met and left to torch's generator."""
        self._scope, self._calls = "", Counter[str]()
        self._tp_rank, self._token_shards = 0, 1
        self._is_cut = self._in_last_mlp = self._is_watching = self.follows_softmax = False

    def apply(self, cuts: dict[str, str], tp_rank: int, token_shards: int) -> None:
        """`cuts` names the layers whose "input" or "output" is a rank's share of the features, or whose adapter's
        input alone is ("adapter"). Call it after blocks are compiled, and before they are set to be recomputed."""
        model, self._tp_rank, self._token_shards = self._model, tp_rank, token_shards
        all_blocks, decoder, head = blocks(model), model.get_submodule(decoder_name(model)), output_head(model)
        own = {*decoder.modules(), *(head.modules() if head else ())}
        for name, module in model.named_modules():
            if type(module) is nn.Dropout and module.p and module in own:
                layer, is_lora, _ = name.partition(".lora_dropout.")
                is_cut = cuts.get(layer) in ("input", "adapter") if is_lora else None
                called_by(module, partial(self._run_module, module, name, is_cut))
        if self._settings:
            for name, side in cuts.items():
                model.get_submodule(name).register_forward_hook(partial(self._note_cut, side == "output"))
        if mlp := self._last_mlp:
            mlp.register_forward_pre_hook(lambda *_: setattr(self, "_in_last_mlp", True))
            mlp.register_forward_hook(lambda *_: setattr(self, "_in_last_mlp", False))
        # The decoder's site is named after the holder of the list of blocks, which in BERT is only a part of it.
        holder = ".".join(next(iter(all_blocks), "").split(".")[:-2])
        for name, module in (all_blocks | {holder: decoder}).items():
            run_inside(module, partial(self._run_scope, module, name))
        for setting in self._settings:
            if "layerdrop" in setting:  # Some models draw for it in Python, where no mode would see it.
                self._name_unkeyed(setting)

    def start(self, batch: MicroBatch, context: ForwardContext) -> None:
        """Before a forward pass. The keys go with the context, which is still there when a block is recomputed."""
        assert batch.occurrences.max() <= 1, "a shared prefix belongs to no one sample"
        owners = np.zeros_like(batch.positions) if batch.owners is None else batch.owners
        keys = draws.token_keys(self.seed, torch.tensor(owners), torch.tensor(batch.positions))
        context.token_keys, context.attention_keys = on_device(keys.numpy(), self._device), self._attention_keys
        self._calls = Counter()

    def _run_scope(self, module: nn.Module, name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not module.training:
            return forward(*args, **kwargs)
        # An adapter's dropout is always a module, so a model without any of its own is spared the mode.
        watched = self._watching() if self._settings and not self._is_watching else nullcontext()
        outer, self._scope, self._calls = (self._scope, self._calls), name, Counter()
        self._is_cut = self._in_last_mlp = False  # A recomputation stops wherever it has enough.
        try:
            with watched:
                return forward(*args, **kwargs)
        finally:
            self._scope, self._calls = outer

    @contextmanager
    def _watching(self) -> Iterator[None]:
        self._is_watching = True
        try:
            with _Watch(self):
                yield
        finally:
            self._is_watching = False

    def _note_cut(self, is_cut: bool, *_: Any) -> None:
        self._is_cut, self.follows_softmax = is_cut, False

    def _run_module(self, module: nn.Dropout, name: str, is_cut: bool | None, _forward: Any, values: Tensor) -> Tensor:
        return self._dropout(values, module.p, name, is_cut) if module.training else values

    def _dropout(self, values: Tensor, rate: float, name: str | None, is_cut: bool | None = None) -> Tensor:
        tokens = current_context().token_keys
        assert tokens is not None
        is_square = values.shape[-2:] == (len(tokens), len(tokens)) and is_cut is None
        # A rank's only head can have the shape of hidden states, and is then told by the softmax before it.
        has_heads = values.ndim == 4 or values.shape[:-2].numel() > 1 or (self._is_cut and self.follows_softmax)
        if is_square and has_heads:
            return draws.dropped(values, self._attention_keys(values.shape[:-2].numel()), 0, rate)
        if (found := self._keys(values, name, is_cut)) is None:
            self._name_unkeyed(kind_of(name or f"dropout in {self._scope}"))
            return torch.native_dropout(values, rate, True)[0]
        return draws.dropped(values, *found, rate)

    def _attention_keys(self, count: int) -> Tensor:
        """[heads, tokens], for the running attention's `count` query heads on this rank."""
        tokens, first = current_context().token_keys, self._tp_rank * self._is_cut * count
        assert tokens is not None
        heads = torch.arange(first, first + count, device=tokens.device)
        return draws.fold(draws.fold(tokens, self._site(f"{self._scope}:attention")), heads[:, None])

    def _keys(self, like: Tensor, name: str | None, is_cut: bool | None = None) -> tuple[Tensor, int] | None:
        """Each row's key and the first column's index in the whole model. None if the rows are not the tokens."""
        context = current_context()
        keys, rows = context.token_keys, like.shape[:-1].numel()
        assert keys is not None
        if like.ndim < 2 or rows != like.shape[-2]:
            return None
        if self._in_last_mlp and context.predicting is not None and rows == len(context.predicting):
            keys = keys[context.predicting]
        elif rows * self._token_shards == len(keys) != rows:
            keys = keys.chunk(self._token_shards)[self._tp_rank]
        elif rows != len(keys):
            return None
        first = self._tp_rank * like.shape[-1] * (self._is_cut if is_cut is None else is_cut)
        return draws.fold(keys, self._site(name or self._scope)), first

    def _site(self, name: str) -> int:
        self._calls[name] += 1
        return draws.number_of(f"{name}#{self._calls[name]}")

    @torch.compiler.disable
    def draw(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """In the place of one of torch's random functions."""
        name, given = function.__name__, partial(_given, args, kwargs)
        if not _has_rate(name, args, kwargs) or name == "native_dropout":  # That one is named where it is called.
            return function(*args, **kwargs)
        if name == "dropout":
            return self._dropout(given(0, "input", None), given(1, "p", 0.5), None)
        if name in ("uniform_", "exponential_", "rand_like") and (found := self._keys(like := args[0], None)):
            values = draws.uniform(*found, like.shape[-1]).view(like.shape)
            if name == "rand_like":
                return values.to(kwargs.get("dtype") or like.dtype)
            if name == "exponential_":
                return like.copy_(-values.log() / given(1, "lambd", 1))
            return like.copy_(given(1, "from", 0) + (given(2, "to", 1) - given(1, "from", 0)) * values)
        result = function(*args, **kwargs)
        # A model with layerdrop draws a number for each block, also where the rate is 0.
        if name != "rand" or result.ndim:
            self._name_unkeyed(f"{name} in {kind_of(self._scope)}")
        return result

    def _name_unkeyed(self, source: str) -> None:
        if source not in self.unkeyed:
            self.unkeyed.add(source)
            logger.warning(
                "The randomness of %s cannot be keyed, because it is not one draw for each token and feature. The "
                "results will differ between layouts and micro-batch sizes, unless it is set to 0.",
                source,
            )


class _Watch(TorchFunctionMode):
    def __init__(self, owner: KeyedDropout) -> None:
        super().__init__()
        self._owner = owner

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _RANDOM_FUNCTIONS:
            return self._owner.draw(function, args, kwargs or {})
        if function in _SOFTMAXES:
            self._owner.follows_softmax = True
        return function(*args, **kwargs or {})


class _Noting(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _RANDOM_FUNCTIONS and _has_rate(function.__name__, args, kwargs or {}):
            self.names.add(function.__name__)
        return function(*args, **kwargs or {})


@torch.no_grad()
def draws_of(forward: Callable[[], Tensor]) -> list[str]:
    """The random functions that it calls, if they change its result."""
    with _Noting() as noted:
        first = forward()
    return sorted(noted.names) if noted.names and not torch.allclose(first, forward(), atol=1e-5) else []


def _given(args: Sequence[Any], kwargs: dict[str, Any], index: int, key: str, default: Any) -> Any:
    return args[index] if index < len(args) else kwargs.get(key, default)


def _has_rate(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """False for a dropout that is off, and so draws nothing."""
    given = partial(_given, args, kwargs)
    if "dropout" in name:
        return bool(given(1, "p", 0.5) and given(2, "training", kwargs.get("train", True)))
    return "attention" not in name or bool(given(4, "dropout_p", 0))
