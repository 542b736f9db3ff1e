"""The plain reference's dropout: the masks that the docs define, made for one whole sample at a time in NumPy.

It shares no code with training. An import contract keeps it so.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def _splitmix(state: NDArray[np.uint64], index: Any) -> NDArray[np.uint64]:
    value = state + (np.atleast_1d(index).astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


class PlainDropout(TorchFunctionMode):
    def __init__(self, model: nn.Module, blocks: Sequence[str], adapters_rate: float) -> None:
        super().__init__()
        self.seed: Sequence[int] = ()
        self._model, self._blocks = model, blocks
        self._decoder = ".".join(blocks[0].split(".")[:-2]) if blocks else ""
        for layer in list(model.modules()) if adapters_rate else ():
            if "lora_dropout" in layer._modules and not hasattr(layer, "parameter_name"):
                layer.get_submodule("lora_dropout").add_module(
                    "default", nn.Dropout(adapters_rate).train(layer.training)
                )

    @contextmanager
    def of_sample(self, index: int | None, length: int) -> Iterator[None]:
        """During one forward pass. A sample that has no index in the step's batch has no dropout."""
        with ExitStack() as undo:
            if index is None:
                for module in self._model.modules():
                    undo.callback(setattr, module, "training", module.training)
                self._model.eval()
            else:
                self._keys = np.zeros(1, np.uint64)
                for number in (*self.seed, index, np.arange(length)):
                    self._keys = _splitmix(self._keys, number)
                self._running, self._counts = [self._decoder], Counter[str]()
                for name, module in self._model.named_modules():
                    if name in self._blocks or type(module) is nn.Dropout:
                        self._follow(name.replace(".modules_to_save.default", ""), module, undo)
                undo.enter_context(self)
            yield

    def _follow(self, name: str, module: nn.Module, undo: ExitStack) -> None:
        undo.enter_context(module.register_forward_pre_hook(lambda *_: self._running.append(name)))
        undo.enter_context(module.register_forward_hook(lambda *_: self._running.__delitem__(-1)))

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (nn.functional.dropout, torch.dropout):
            given = dict(zip(("input", "p", "training"), args, strict=False)) | kwargs
            values, rate = given["input"], given["p"]
            if rate and given.get("training", given.get("train")) and (drawn := self._draw(values)) is not None:
                return values * (drawn >= round(rate * 65536)) * (1 / (1 - rate) if rate < 1 else 0)
        if function in (Tensor.uniform_, Tensor.exponential_, torch.rand_like):
            like = args[0]
            if (drawn := self._draw(like)) is not None:
                share = (drawn + 0.5) / 65536
                if function is torch.rand_like:
                    return share.to(like.dtype)
                if function is Tensor.exponential_:
                    return like.copy_(-share.log() / (args[1] if args[1:] else 1))
                low, high = args[1:] or (0, 1)
                return like.copy_(low + (high - low) * share)
        return function(*args, **kwargs)

    def _draw(self, like: Tensor) -> Tensor | None:
        """From 0 to 65535, for each element."""
        site, length = self._running[-1], len(self._keys)
        if like.ndim < 2 or like.shape[-2] != length:
            return None
        heads = like.shape[:-2].numel()
        is_attention = like.shape[-1] == length and (like.ndim == 4 or heads > 1)
        if is_attention:
            site = next(name for name in self._running[::-1] if name in (*self._blocks, self._decoder)) + ":attention"
        elif heads > 1:
            return None
        self._counts[site] += 1
        digest = hashlib.sha256(f"{site}#{self._counts[site]}".encode()).digest()
        rows = _splitmix(self._keys, int.from_bytes(digest[:7], "little"))
        if is_attention:
            rows = _splitmix(rows, np.arange(heads)[:, None])
        columns = np.arange(like.shape[-1], dtype=np.uint64)
        bits = _splitmix(rows[..., None], columns // np.uint64(4)) >> (columns % np.uint64(4) * np.uint64(16))
        drawn = (bits + np.uint64(32768)) % np.uint64(65536)  # The 16 bits are a signed number.
        return torch.tensor(drawn.astype(np.int32), device=like.device).view(like.shape)
