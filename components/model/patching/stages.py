"""Running some consecutive blocks of a stock model through its own forward, which knows nothing of that.

A stage starts from the output of the block before it, and ends with the output of its own last block.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from meshtune.components.model.patching.wrappers import replaced
from meshtune.components.model.structure import UnsupportedModelError, blocks, unwrapped


@dataclass(frozen=True)
class BlockOutputs:
    """What the model's loop over its blocks expects back from each."""

    lengths: tuple[int | None, ...]
    """Of the tuple that starts with the hidden states. None for the hidden states alone."""
    streams: int
    """How many vectors of the hidden size there are for each token."""


@dataclass(frozen=True)
class Stage:
    index: int
    blocks: range
    is_last: bool
    outputs: BlockOutputs
    token_shards: int = 1
    """Under sequence parallelism, what passes between blocks is one of this many shares of the tokens."""

    def run(self, model: Any, forward: Callable[[], Any], received: Tensor | None) -> Any:
        """The last stage returns what `forward` does; the others, their hidden states.

        `received` is that of the stage before. It may be flattened, with anything after its end.
        """
        if not self.blocks:
            return received
        names, modules = zip(*blocks(model).items(), strict=True)
        with ExitStack() as undo:
            if received is not None and skips_lookup(model.get_input_embeddings()):
                undo.enter_context(_without_lookup(model.get_input_embeddings(), received))
            for index in range(self.blocks.start):
                stand_in = _StandIn(modules[index], self.outputs.lengths[index])
                if index == self.blocks.start - 1:
                    stand_in.answer = lambda given: self._shaped(received, given)
                model.set_submodule(names[index], stand_in)
                undo.callback(model.set_submodule, names[index], modules[index])
            if self.is_last:
                return forward()
            undo.enter_context(modules[self.blocks[-1]].register_forward_hook(_end_stage))
            try:
                forward()
            except _StageEnd as end:
                return end.hidden
        raise UnsupportedModelError(f"the model does not run {names[self.blocks[-1]]}")

    def _shaped(self, received: Any, given: Tensor) -> Tensor:
        shape = given.shape if self.token_shards == 1 else (*given.shape[:-2], -1, given.shape[-1])
        return received.flatten()[: given.numel() // self.token_shards].view(shape).to(given.dtype)


def skips_lookup(embedding: nn.Module) -> bool:
    """Whether the later stages can do without this embedding's weights."""
    return isinstance(unwrapped(embedding), nn.Embedding)


def _without_lookup(embedding: nn.Module, like: Tensor) -> AbstractContextManager[None]:
    """The model still needs something of the embeddings' shape, to work out its positions and masks."""
    table: Any = unwrapped(embedding)
    return replaced(embedding, "forward", lambda ids: like.new_zeros(*ids.shape, table.embedding_dim))


class _StandIn(nn.Module):
    """Takes the place of an earlier stage's block, whose own hooks would have the sharder gather its weights."""

    def __init__(self, block: nn.Module, length: int | None) -> None:
        super().__init__()
        self._block, self._length = [block], length  # In a list, so that it does not become a child.
        self.answer: Callable[[Tensor], Tensor] = lambda given: given

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_block"][0], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        hidden = self.answer(args[0] if args else kwargs["hidden_states"])
        return hidden if self._length is None else (hidden, *[None] * (self._length - 1))


class _StageEnd(Exception):
    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


def _end_stage(_block: nn.Module, _args: Any, output: Any) -> None:
    raise _StageEnd(output if isinstance(output, torch.Tensor) else output[0])
