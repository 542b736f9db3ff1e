"""A model's initial weights as a stream of whole tensors, one layer in memory at a time.

Each rank reads the stream and keeps its own slices. This file holds our use of transformers' private loader,
which is what knows how a checkpoint's keys map to a module's (Mixtral's experts, say, are stacked on the way).
"""

import hashlib
import json
import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import LoadStateDictConfig
from transformers.pytorch_utils import Conv1D

from meshtune.components.config.schema import PeftConfig
from meshtune.components.errors import UserError
from meshtune.components.model.adapter_weights import with_stored_adapter
from meshtune.components.model.build import build_empty
from meshtune.components.model.lora import StoredLora
from meshtune.components.model.new_tokens import with_new_rows
from meshtune.components.model.quantization.layers import as_training_sees, packings
from meshtune.components.model.quantization.packing import Packing
from meshtune.components.model.seeding import seed_of, seeded
from meshtune.components.model.source import ModelSource
from meshtune.components.model.stored_keys import check_stored_keys, renamed_keys
from meshtune.components.model.structure import (
    SCALAR_HEAD,
    head_name,
    layer_of,
    set_tensor,
    tied_names,
    token_tables,
)
from meshtune.components.model.tensor_files import read_tensors, stored_dtypes

logger = logging.getLogger(__name__)

NamedTensors = Iterator[tuple[str, Tensor]]


def initial_weights(
    source: ModelSource, seed: int, skipped: Collection[str] = (), peft: PeftConfig | None = None
) -> NamedTensors:
    """`skipped` names blocks whose weights the caller has no use for.

    The source's adapter is merged, unless `peft` is that adapter, to train on.
    """
    if source.adapter:
        of_base = initial_weights(source.without_adapter(), seed, skipped)
        if nf4 := source.adapter.nf4:
            of_base = as_training_sees(of_base, packings(build_empty(source.without_adapter()), nf4, None))
        return with_stored_adapter(of_base, source, source.adapter, merge=not isinstance(peft, StoredLora))
    if source.new_rows:
        model = build_empty(source)
        shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        tables = [f"{name}.weight" for name in token_tables(model)]
        return with_new_rows(initial_weights(source.without_new_rows(), seed, skipped), shapes, tables, source.new_rows)
    # Buffers that the constructor draws at random must not differ between ranks either.
    with seeded(seed):
        scratch = build_empty(source)
    return _pretrained(scratch, source, seed, skipped) if source.weights else _random(scratch, seed, skipped)


def base_packings(source: ModelSource, peft: PeftConfig | None) -> dict[str, Packing]:
    """The base model's weights that the run, or the one that trained its adapter, has rounded to NF4."""
    model = build_empty(source.without_adapter())
    return packings(model, source.nf4, peft) | packings(model, source.adapter.nf4 if source.adapter else None, None)


def base_as_trained(source: ModelSource, peft: PeftConfig | None) -> NamedTensors:
    """For stock code, which gets them as plain floats."""
    weights = initial_weights(source.without_adapter().without_new_rows(), seed=0)
    return as_training_sees(weights, base_packings(source, peft))


def fingerprint(source: ModelSource) -> str:
    """Tells one model from another wherever its files lie, from its settings and samples of its weights."""
    digest = hashlib.sha256(json.dumps(source.definition, sort_keys=True).encode())
    for path in source.weight_files():
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(2**14, size // 256)):
                file.seek(offset)
                digest.update(file.read(2**14))
    if source.adapter:
        digest.update(source.adapter.digest())
    return digest.hexdigest()


def source_keys(source: ModelSource) -> dict[str, str]:
    """Each tensor's key in the source's files, where that is just another name."""
    return renamed_keys(build_empty(source), [key for file in source.weight_files() for key in stored_dtypes(file)])


def with_checkpoint_keys(model: PreTrainedModel, tensors: dict[str, Tensor], keys: dict[str, str]) -> dict[str, Tensor]:
    """One layer's tensors under their `source_keys`, and the others as `save_pretrained` would name and shape them."""
    others = revert_weight_conversion(model, {name: tensor for name, tensor in tensors.items() if name not in keys})
    return others | {keys[name]: tensor for name, tensor in tensors.items() if name in keys}


def by_layer(names: Iterable[str]) -> dict[str, list[str]]:
    layers = defaultdict(list)
    for name in names:
        layers[layer_of(name)].append(name)
    return layers


def _pretrained(scratch: PreTrainedModel, source: ModelSource, seed: int, skipped: Collection[str]) -> NamedTensors:
    home, contents = str(source.name), {file: stored_dtypes(file) for file in source.weight_files()}
    file_of = {key: file for file, keys in contents.items() for key in keys}
    read_as = {key: key for key in file_of} | (_vocabulary_head(source, file_of) if source.has_scalar_head else {})
    file_of = {key: file for key, file in file_of.items() if read_as[key]}
    # Against the whole model, so that every pipeline rank, and a check of the first layers, has the same verdict.
    whole = scratch if source.uncut() is source else build_empty(source.uncut())
    dtype_of = {read_as[key]: contents[file][key] for key, file in file_of.items()}
    parts = source.stored_as.parts(dtype_of) if source.stored_as else {}
    taken = set(chain(*parts.values()))
    check_stored_keys(whole, {key: dtype_of[key] for key in dtype_of if key not in taken} | dict.fromkeys(parts), home)

    ties = tied_names(scratch)
    conversions = get_model_conversion_mapping(scratch)
    every_name = list(scratch.state_dict())
    missing = {name for name, _ in scratch.named_parameters()}
    tied_sums: dict[str, Tensor] = {}
    weight_of = {key: name for name, keys in parts.items() for key in keys}
    layers = defaultdict(list)
    for key in sorted(file_of, key=lambda key: re.sub(r"\d+", lambda number: number[0].zfill(9), key)):
        layers[layer_of(weight_of.get(key, key))].append(key)
    for layer, keys in layers.items():
        if layer in skipped:
            missing -= {name for name in missing if layer_of(name) == layer}
            continue
        stored = {read_as[key]: tensor for key, tensor in _read(keys, file_of).items()}
        if source.stored_as:
            source.stored_as.dequantize(stored, parts, home, _transposed(scratch))
        # In the stored dtype a tensor stays a view of the mapped file, and a rank touches only its own slice.
        dtypes = {tensor.dtype for tensor in stored.values() if tensor.is_floating_point()}
        dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        nn.Module.to(scratch, dtype)
        loading = LoadStateDictConfig(dtype=dtype, weight_mapping=conversions)
        report, _ = scratch._load_pretrained_model(scratch, stored, None, loading)
        for name, found, wanted in report.mismatched_keys:
            if layer_of(name) == SCALAR_HEAD:
                raise UserError(f"model: '{home}' is a classifier of {found[0]} labels, but a reward is one number.")
            raise UserError(
                f"model: {name} has shape {list(found)} in '{home}', but its config implies {list(wanted)}."
            )
        for name in (name for name in every_name if name not in report.missing_keys):
            tensor = scratch.get_parameter_or_buffer(name)
            set_tensor(scratch, name, nn.Parameter(tensor.to("meta")) if name in missing or name in ties else tensor)
            first_name = ties.get(name, name)
            if first_name in ties.values():
                _check_tie(tied_sums, first_name, tensor, home)
            missing.discard(first_name)
            yield first_name, tensor.detach()
    if new := sorted(name for name in missing if layer_of(name) == SCALAR_HEAD):
        logger.info("'%s' has no scalar head, so one is drawn from the seed.", home)
        missing -= set(new)
        yield from ((name, _new_head(name, scratch, seed)) for name in new)
    if missing:
        raise UserError(f"model: '{home}' lacks {len(missing)} of the model's weights, such as {min(missing)}.")


def _transposed(model: nn.Module) -> tuple[str, ...]:
    """The ends of the keys of the weights that have their input features first."""
    return tuple(
        {name.partition(".")[2] + ".weight" for name, layer in model.named_modules() if isinstance(layer, Conv1D)}
    )


def _vocabulary_head(source: ModelSource, keys: Collection[str]) -> dict[str, str]:
    """Its keys, which a reward model leaves out: "". If one is all that is stored of the embedding, that one's name."""
    model = build_empty(replace(source, has_scalar_head=False))
    head = head_name(model)
    renamed = renamed_keys(model, keys)
    stand_ins = {name: tied for name, tied in tied_names(model).items() if renamed.get(tied, tied) not in keys}
    return {
        renamed.get(name, name): stand_ins.get(name, "") for name in model.state_dict() if name.startswith(f"{head}.")
    }


def _new_head(name: str, model: PreTrainedModel, seed: int) -> Tensor:
    """As transformers draws a linear layer."""
    spread = getattr(model.config.get_text_config(), "initializer_range", None) or 0.02
    generator = torch.Generator().manual_seed(seed_of(name, seed))
    return torch.randn(model.get_parameter(name).shape, generator=generator) * spread * name.endswith("weight")


def _check_tie(seen: dict[str, Tensor], name: str, tensor: Tensor, home: str) -> None:
    some_values = tensor.detach().flatten()[:4096].float().clone()
    if not torch.equal(seen.setdefault(name, some_values), some_values):
        raise UserError(
            f"model: the config of '{home}' ties {name} to a weight that is stored with other values. "
            "Set model.overrides.tie_word_embeddings=false."
        )


def _read(keys: list[str], file_of: dict[str, Path]) -> dict[str, Tensor]:
    # Files are mapped anew for each layer, so that pages already read stop counting as this process's memory.
    found: dict[str, Tensor] = {}
    for file in {file_of[key] for key in keys}:
        found |= read_tensors(file, [key for key in keys if file_of[key] == file])
    return found


def _random(scratch: PreTrainedModel, seed: int, skipped: Collection[str]) -> NamedTensors:
    """The model's own initialisation, with each layer seeded by its name, so that no layout can change a value."""
    empty = dict(scratch.named_parameters())
    yield from ((name, tensor) for name, tensor in scratch.state_dict().items() if not tensor.is_meta)
    for layer, names in by_layer(empty).items():
        if layer in skipped:
            continue
        for name in names:
            set_tensor(scratch, name, nn.Parameter(torch.full_like(empty[name], torch.nan, device="cpu")))
        # The layer's ancestors run too: some of them initialise, or rescale, what lies below them.
        for path, module in scratch.named_modules():
            related = f"{path}.".startswith(f"{layer}.") or f"{layer}.".startswith(f"{path}.") or not path
            module._is_hf_initialized = not related
        with seeded(seed_of(layer, seed)):
            scratch.initialize_weights()
        for name in names:
            tensor = scratch.get_parameter(name).detach()
            if tensor.isnan().any():
                raise UserError(f"model.config: transformers has no way to initialise {name}. Use saved weights.")
            set_tensor(scratch, name, empty[name])
            yield name, tensor
