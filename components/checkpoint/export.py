"""Writing a folder that stock transformers or peft loads, one layer in memory at a time."""

import copy
import json
import logging
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel

from meshtune.components.checkpoint.assets import Assets
from meshtune.components.checkpoint.manifest import Manifest
from meshtune.components.checkpoint.model_card import write_model_card
from meshtune.components.config.schema import PeftConfig
from meshtune.components.engine.starting_weights import frozen_weights
from meshtune.components.errors import RunError, UserError, root_cause
from meshtune.components.model import lora
from meshtune.components.model.build import build_empty
from meshtune.components.model.hub import ADAPTER_CONFIG
from meshtune.components.model.settings import with_tie
from meshtune.components.model.source import ModelSource
from meshtune.components.model.weights import by_layer, with_checkpoint_keys
from meshtune.components.parallel.sharder import Layers, Sharder
from meshtune.components.run import atomic

logger = logging.getLogger(__name__)

# One file's tensors are in memory at a time: about an eighth of the model, within these bounds.
_FILE_BYTES = (300 * 10**6, 5 * 10**9)
_ADAPTER_WEIGHTS = "adapter_model.safetensors"


def gathered_layers(sharder: Sharder, names: Iterable[str], dtype: torch.dtype) -> Layers:
    """A collective: every rank has to go through all of it. The tensors are valid on rank 0."""
    model = sharder.model.model
    for layer in by_layer(names).values():
        yield {
            name: sharder.whole(name, dtype=stored_dtype(model, name, sharder.everything[name], dtype)).cpu()
            for name in layer
        }


def final_layers(sharder: Sharder, names: list[str], source: ModelSource, peft: PeftConfig | None, seed: int) -> Layers:
    """The same, except that frozen weights are the source's own where a bf16 run holds them rounded."""
    stock, everything, exact = sharder.model.model, sharder.everything, {}
    held_in_bf16 = (name for name in names if everything[name].dtype == torch.bfloat16)
    rounded = {
        name for name in held_in_bf16 if stored_dtype(stock, name, everything[name], source.dtype) != torch.bfloat16
    }
    if rounded and sharder.mesh.rank == 0:
        model = build_empty(source, peft)  # A pipeline rank's own is not whole.
        try:
            exact = dict(frozen_weights(model, rounded, source, peft, seed))
        except (RunError, OSError, SafetensorError) as error:
            logger.warning("Frozen weights are exported rounded to bf16, as the source is unreadable: %s", error)
    for layer in gathered_layers(sharder, names, source.dtype):
        yield {name: tensor.copy_(exact.pop(name)) if name in exact else tensor for name, tensor in layer.items()}


def merged_layers(sharder: Sharder, source: ModelSource, peft: PeftConfig, dtype: torch.dtype | None = None) -> Layers:
    """The same for all of the model, with its adapters folded in."""
    model, dtype = build_empty(source, peft), dtype or source.dtype
    for layer in gathered_layers(sharder, sharder.everything, torch.float32):
        yield as_stored(model, lora.merged(model, layer), dtype) if sharder.mesh.rank == 0 else {}


def as_stored(model: PreTrainedModel, layer: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    return {name: tensor.to(stored_dtype(model, name, tensor, dtype)) for name, tensor in layer.items()}


def stored_dtype(model: PreTrainedModel, name: str, tensor: Tensor, dtype: torch.dtype) -> torch.dtype:
    kept_in_fp32 = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    if not tensor.is_floating_point():
        return tensor.dtype
    return torch.float32 if any(part in name for part in kept_in_fp32) else dtype


def write(
    folder: Path,
    layers: Layers,
    assets: Assets,
    dtype: torch.dtype,
    adapter: PeftConfig | None,
    manifest: Manifest,
    metrics: bytes,
    check: Callable[[], None] = lambda: None,
) -> None:
    """An adapter's folder, or with `adapter` None a model's. It appears once it is complete, and `check` passes."""
    layers = _only_finite(layers, assets.model, manifest.step)
    with staged(folder, check) as staging:
        if adapter is None:
            _write_model(staging, layers, assets, dtype, manifest.source_keys)
        else:
            _write_adapter(staging, layers, assets, adapter, manifest)
        write_model_card(staging, manifest, metrics, is_adapter=adapter is not None, name=str(folder.resolve()))


def copy_adapter(
    adapter: Path, folder: Path, dtype: torch.dtype | None, base_model: str | None, manifest: Manifest, metrics: bytes
) -> None:
    """Of `final/` or `best/`. It needs no base model, and `base_model` is only written down."""
    with staged(folder) as staging:
        shutil.copytree(
            adapter, staging, ignore=lambda *_: [staging.name], copy_function=shutil.copyfile, dirs_exist_ok=True
        )
        if dtype:
            tensors = {key: tensor.to(dtype) for key, tensor in load_file(adapter / _ADAPTER_WEIGHTS).items()}
            if key := next((key for key, tensor in tensors.items() if not tensor.isfinite().all()), None):
                raise UserError(f"{key} is too large for {dtype}, so no adapter is written. Leave --dtype out.")
            _save(tensors, staging / _ADAPTER_WEIGHTS)
        if base_model:
            manifest, file = replace(manifest, base_model=base_model), staging / ADAPTER_CONFIG
            moved = {"base_model_name_or_path": base_model, "revision": manifest.base_commit}
            file.write_text(json.dumps(json.loads(file.read_bytes()) | moved, indent=2))
        write_model_card(staging, manifest, metrics, is_adapter=True, name=str(folder.resolve()))


@contextmanager
def staged(folder: Path, check: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """A folder to fill. It becomes `folder` at the end, or else is removed."""
    staging = atomic.staging_path(folder)
    shutil.rmtree(staging, ignore_errors=True)
    try:
        staging.mkdir(parents=True)
        yield staging
        atomic.publish(folder, check)
    except (OSError, SafetensorError) as error:
        check()
        raise RunError(f"Could not write {folder}: {root_cause(error)}.") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _only_finite(layers: Layers, model: PreTrainedModel, step: int) -> Layers:
    masks = {lora.stock_name(name) for name, _ in model.named_buffers()}  # A buffer may be one, and hold -inf.
    for layer in layers:
        for name, tensor in layer.items():
            if not (tensor.is_floating_point() and tensor.numel()):
                continue
            ends, dtype = torch.stack(torch.aminmax(tensor)), str(tensor.dtype).removeprefix("torch.")
            if ends.isnan().any():
                raise UserError(f"{name} holds NaN at step {step}, so no model is written. The run has diverged.")
            if ends.isinf().any() and lora.stock_name(name) not in masks:
                fix = "The run has diverged" if dtype == "float32" else "Try `meshtune export --dtype float32`"
                raise UserError(f"{name} is too large for {dtype} at step {step}, so no model is written. {fix}.")
        yield layer


def write_adapter_weights(folder: Path, layers: Layers, model: PreTrainedModel) -> None:
    contents = lora.adapter_file_contents(model, {name: tensor for layer in layers for name, tensor in layer.items()})
    _save(contents, folder / _ADAPTER_WEIGHTS)


def write_weights(
    folder: Path, layers: Layers, model: PreTrainedModel, dtype: torch.dtype, keys: dict[str, str]
) -> None:
    file_bytes = min(max(model.num_parameters() * dtype.itemsize // 8, _FILE_BYTES[0]), _FILE_BYTES[1])
    _write_weights(folder, (with_checkpoint_keys(model, layer, keys) for layer in layers), file_bytes)


def _save(tensors: dict[str, Tensor], file: Path) -> None:
    save_file(tensors, file, metadata={"format": "pt"})
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors makes it private, whatever the umask says.


def _write_adapter(folder: Path, layers: Layers, assets: Assets, config: PeftConfig, manifest: Manifest) -> None:
    write_adapter_weights(folder, layers, assets.model)
    lora.save_adapter_config(assets.model, config, manifest.base_model, manifest.base_commit, folder)
    assets.save(folder, config=None)  # With a config.json, transformers would look for the base weights here.


def _write_model(folder: Path, layers: Layers, assets: Assets, dtype: torch.dtype, keys: dict[str, str]) -> None:
    model, config = assets.model, copy.deepcopy(assets.config)
    write_weights(folder, layers, model, dtype, keys)
    config.architectures, config.dtype = [type(model).__name__], dtype
    if getattr(config, "tie_word_embeddings", False) and not model.config.tie_word_embeddings:
        config = with_tie(config, False)
    assets.save(folder, config)


def _write_weights(folder: Path, layers: Layers, file_bytes: int) -> None:
    keys_by_file: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total_bytes = 0

    def flush() -> None:
        _save(pending, folder / str(len(keys_by_file)))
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
