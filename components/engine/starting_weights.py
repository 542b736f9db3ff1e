"""The weights that a run starts from. The engine loads them, and an export takes those that the run has not saved."""

from collections.abc import Collection

from torch import Size
from transformers import PreTrainedModel

from meshtune.components.config.schema import PeftConfig
from meshtune.components.model.lora import is_adapter_weight, with_adapter_weights
from meshtune.components.model.quantization.layers import as_training_sees, packings
from meshtune.components.model.quantization.packing import Packing
from meshtune.components.model.source import ModelSource
from meshtune.components.model.structure import blocks, stored_tensors
from meshtune.components.model.weights import NamedTensors, initial_weights


def starting_weights(
    model: PreTrainedModel,
    shapes: dict[str, Size],
    held: dict[str, Packing],
    source: ModelSource,
    peft: PeftConfig | None,
    seed: int,
) -> NamedTensors:
    """For a `model` that may be cut, so `shapes` and `held` are the whole one's. A name's last tensor counts."""
    skipped = [name for name, block in blocks(model).items() if not list(block.parameters())]
    return with_adapter_weights(model, initial_weights(source, seed, skipped, peft), shapes, seed, held)


def frozen_weights(
    model: PreTrainedModel, names: Collection[str], source: ModelSource, peft: PeftConfig | None, seed: int
) -> NamedTensors:
    """Those of a whole `model` that have these names, with the values that training saw."""
    shapes, held = {name: tensor.shape for name, tensor in stored_tensors(model)}, packings(model, source.nf4, peft)

    def stream(wanted: set[str]) -> NamedTensors:
        weights = starting_weights(model, shapes, held, source, peft, seed) if wanted else ()
        return as_training_sees(((name, tensor) for name, tensor in weights if name in wanted), held)

    # A stored adapter's weights come after all layers, which a reader that goes layer by layer cannot wait for.
    of_adapter = set(filter(is_adapter_weight, names)) if source.adapter else set()
    yield from dict(stream(of_adapter)).items()
    yield from stream(set(names) - of_adapter)
