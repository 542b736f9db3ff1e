"""What each block keeps for its backward pass, measured by running it on weights that take no memory."""

import mmap
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from meshtune.components.data.batching.micro_batch import MicroBatch
from meshtune.components.data.sample import Sample
from meshtune.components.model.language_model import LanguageModel
from meshtune.components.model.structure import blocks, retie, set_tensor, tied_names

# A prime, so that a size that is a multiple of it comes from the tokens. Just short of recurrent layers' chunks of 64.
_TOKENS = 61


class Kept(NamedTuple):
    """One tensor. The modules are named from inside the block."""

    maker: str
    user: str
    width: int
    size: float
    """Bytes for each of what it grows with."""
    grows_with: Literal["tokens", "pairs", "nothing"]
    """Attention probabilities grow with the pairs of query and key, and a sum of weights with nothing."""


def measure_activations(model: LanguageModel, dtype: torch.dtype) -> dict[str, list[Kept]]:
    """For each block's name. Only one block of each kind runs. This uses the model up."""
    zeros = _give_zeros(model.model, dtype)
    shapes = {weight.shape for weight in model.parameters()}
    runs: dict[object, _BlockRun] = {}
    kept: dict[str, list[Kept]] = {}
    for name, block in blocks(model.model).items():
        # The first block differs in that, under LoRA, its input needs no gradient.
        kind = (
            min(len(kept), 1),
            *((key, weight.shape, weight.requires_grad) for key, weight in block.named_parameters()),
        )
        if kind not in runs:
            runs[kind] = _BlockRun(block, zeros.data_ptr(), shapes)
        block.forward, kept[name] = runs[kind].forward, runs[kind].kept
    ids = np.zeros(_TOKENS, np.int64)
    model(MicroBatch.of_sample(Sample(ids, ids)), objective=lambda *_: torch.zeros(()))
    return kept


def _give_zeros(model: nn.Module, dtype: torch.dtype) -> Tensor:
    """Every weight becomes a view of one read-only mapping, all of whose pages are the system's page of zeros."""
    size = max(weight.numel() for weight in model.parameters()) * dtype.itemsize
    with warnings.catch_warnings(action="ignore"):  # That it is read-only.
        zeros = torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ), dtype=dtype)
    ties = tied_names(model)
    for name, weight in list(model.named_parameters()):
        set_tensor(model, name, nn.Parameter(zeros[: weight.numel()].view(weight.shape), weight.requires_grad))
    retie(model, ties)
    return zeros


class _BlockRun:
    def __init__(self, block: nn.Module, weights_address: int, weight_shapes: set[torch.Size]) -> None:
        self.kept: list[Kept] = []
        self._block, self._forward, self._weight_shapes = block, block.forward, weight_shapes
        self._seen: dict[int, Tensor | None] = {weights_address: None}  # Holding them keeps their addresses apart.
        self._running: list[tuple[str, set[int]]] = []
        self._output: Any = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._output is None:
            for name, module in self._block.named_modules():
                if name:
                    module.forward = partial(self._run, name, module.forward)
            with torch.autograd.graph.saved_tensors_hooks(self._keep, lambda tensor: tensor):
                self._output = self._run("", self._forward, *args, **kwargs)
        return self._output

    def _run(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        inputs = {_address(value) for value in (*args, *kwargs.values()) if isinstance(value, Tensor)}
        self._running.append((name, inputs))
        output = forward(*args, **kwargs)
        self._running.pop()
        return output

    def _keep(self, tensor: Tensor) -> Tensor:
        if (address := _address(tensor)) not in self._seen:
            self._seen[address] = tensor
            maker = ""
            for name, inputs in self._running:
                if address in inputs:
                    break
                maker = name
            size, width = tensor.untyped_storage().nbytes(), tensor.shape[-1] if tensor.ndim else 1
            turned = (*tensor.shape[:-2], *tensor.shape[:-3:-1])
            # The adapters of experts are kept as stacks of another shape than they are stored in.
            is_stack = tensor.ndim == 3 and any(
                len(one) == 3 and one[0] == len(tensor) > 1 for one in self._weight_shapes
            )
            is_weight = size % _TOKENS and (is_stack or {tensor.shape, turned} & self._weight_shapes)
            kept = partial(Kept, maker, self._running[-1][0], width)
            if size % _TOKENS**2 == 0:
                self.kept.append(kept(size / _TOKENS**2, "pairs"))
            else:
                self.kept.append(kept(size, "nothing") if is_weight else kept(size / _TOKENS, "tokens"))
        return tensor


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
