"""Writing a folder that stock transformers loads, one layer in memory at a time."""

import copy
import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig

from meshtune.components.checkpoint import atomic
from meshtune.components.model.source import ModelSource
from meshtune.components.model.weights import by_layer, with_checkpoint_keys
from meshtune.components.parallel.sharder import Sharder

# Rank 0 holds one file's tensors at a time: about an eighth of the model, within these bounds.
_FILE_BYTES = (300 * 10**6, 5 * 10**9)


def export_model(
    folder: Path, sharder: Sharder, source: ModelSource, chat_template: str | None, stop_token_ids: Sequence[int]
) -> None:
    """Every rank calls this, and rank 0 writes. The folder appears only when it is complete."""
    layers = _gathered_layers(sharder, source.dtype)
    if sharder.mesh.rank != 0:
        for _ in layers:
            pass
        return
    staging = atomic.staging_path(folder)
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    model = sharder.model.model
    total_bytes = sum(tensor.numel() for tensor in sharder.tensors.values()) * source.dtype.itemsize
    file_bytes = min(max(total_bytes // 8, _FILE_BYTES[0]), _FILE_BYTES[1])
    _write_weights(staging, (with_checkpoint_keys(model, layer) for layer in layers), file_bytes)

    config = copy.deepcopy(source.config)
    config.architectures, config.dtype = [type(model).__name__], source.dtype
    config.save_pretrained(staging)
    generation = _stopping_at(stop_token_ids, source.generation_config())
    # `save_pretrained` would refuse the inconsistent sampling settings that some published models have.
    generation.to_json_file(staging / "generation_config.json", use_diff=True)
    if source.tokenizer is not None:
        tokenizer = copy.deepcopy(source.tokenizer)
        tokenizer.chat_template = chat_template or tokenizer.chat_template
        tokenizer.save_pretrained(staging)
    atomic.publish(folder)


def _gathered_layers(sharder: Sharder, dtype: torch.dtype) -> Iterator[dict[str, Tensor]]:
    kept_in_fp32 = getattr(sharder.model.model, "_keep_in_fp32_modules_strict", None) or ()

    def stored_dtype(name: str) -> torch.dtype | None:
        keeps_dtype = not sharder.tensors[name].is_floating_point() or any(part in name for part in kept_in_fp32)
        return None if keeps_dtype else dtype

    for names in by_layer(sharder.tensors).values():
        yield {name: sharder.whole(name, stored_dtype(name)).cpu() for name in names}


def _write_weights(folder: Path, layers: Iterable[dict[str, Tensor]], file_bytes: int) -> None:
    keys_by_file: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total_bytes = 0

    def flush() -> None:
        save_file(pending, folder / str(len(keys_by_file)), metadata={"format": "pt"})
        keys_by_file.append(list(pending))
        pending.clear()

    for layer in layers:
        for key, tensor in layer.items():
            if pending and sum(other.nbytes for other in pending.values()) + tensor.nbytes > file_bytes:
                flush()
            # The parts of a fused weight are views of one tensor, which safetensors does not take.
            is_part = tensor.untyped_storage().nbytes() > tensor.nbytes
            pending[key] = tensor.clone(memory_format=torch.contiguous_format) if is_part else tensor.contiguous()
            total_bytes += tensor.nbytes
    flush()

    count = len(keys_by_file)
    weight_map: dict[str, str] = {}
    for index, keys in enumerate(keys_by_file):
        name = "model.safetensors" if count == 1 else f"model-{index + 1:05}-of-{count:05}.safetensors"
        (folder / str(index)).rename(folder / name)
        weight_map |= dict.fromkeys(keys, name)
    if count > 1:
        contents = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(contents, indent=2))


def _stopping_at(stop_token_ids: Sequence[int], generation: GenerationConfig) -> GenerationConfig:
    """A chat template's end-of-turn token is often not the EOS that the base model stops at."""
    known = generation.eos_token_id
    known = [] if known is None else [known] if isinstance(known, int) else list(known)
    if stops := list(dict.fromkeys([*stop_token_ids, *known])):
        generation.eos_token_id = stops
        generation._from_model_config = False  # Otherwise loading may derive it from config.json again.
    return generation
