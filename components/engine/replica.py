"""The whole model on every rank, for sampling.

A token takes a whole forward pass, so any layout's collectives would cost more than its work. A rank that holds a
weight whole lends it, and the others are gathered for as long as they are needed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial

from torch import Tensor, nn

from meshtune.components.config.schema import PeftConfig
from meshtune.components.model.balance import for_inference
from meshtune.components.model.language_model import ForwardPath, LanguageModel, build_model
from meshtune.components.model.patching.rounding import Rounding
from meshtune.components.model.patching.unpacking import unpack_while_running
from meshtune.components.model.source import ModelSource
from meshtune.components.model.structure import retie, set_tensor, stored_tensors, tied_names
from meshtune.components.parallel.parallelize import fit_expert_kernel
from meshtune.components.parallel.sharder import Sharder


@dataclass
class Replica:
    source: ModelSource
    path: ForwardPath
    peft: PeftConfig | None
    sharder: Sharder
    rounding: Rounding | None

    @contextmanager
    def filled(self) -> Iterator[LanguageModel]:
        """With the weights as they are now. A collective."""
        stock, sharder = self._model.model, self.sharder
        empty, ties = dict(stored_tensors(stock)), tied_names(stock)
        try:
            for name, tensor in empty.items():
                is_weight = isinstance(tensor, nn.Parameter)
                whole = sharder.everywhere(name, sharder.dtype if is_weight and tensor.is_floating_point() else None)
                set_tensor(stock, name, nn.Parameter(whole, requires_grad=False) if is_weight else whole)
            retie(stock, ties)
            yield self._model
        finally:
            for name, tensor in empty.items():
                set_tensor(stock, name, tensor)
            retie(stock, ties)

    @cached_property
    def _model(self) -> LanguageModel:
        device = self.sharder.mesh.device
        model = build_model(
            replace(self.source, config=for_inference(self.source.config)), self.path, self.peft, device
        )
        fit_expert_kernel(model.model)
        if self.rounding:
            self.rounding.apply(model.model, {})
        unpackers = {name: partial(self._unpacked, name) for name in self.sharder.packings}
        unpack_while_running(model.model, unpackers, recomputed=False)
        for name, buffer in list(model.named_buffers(remove_duplicate=False)):
            set_tensor(model, name, buffer.to(device))
        return model.eval()

    def _unpacked(self, name: str, packed: Tensor) -> Tensor:
        sharder = self.sharder
        return sharder.packings[name].unpack(packed, sharder.dtype, self.path.compiled).view(sharder.shapes[name])
