"""`meshtune export`: any checkpoint to a Hugging Face folder, in one process."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor
from transformers import PreTrainedModel

from meshtune.components.checkpoint import export
from meshtune.components.checkpoint.assets import Assets, tokenizes_alike
from meshtune.components.checkpoint.manifest import Manifest
from meshtune.components.checkpoint.resume import open_checkpoint
from meshtune.components.checkpoint.state import weight_key
from meshtune.components.checkpoint.storage import Pieces, Reader
from meshtune.components.config.schema import ModelConfig, PeftConfig
from meshtune.components.errors import UserError, explaining_os_errors
from meshtune.components.model import lora
from meshtune.components.model.build import build_empty
from meshtune.components.model.hub import ADAPTER_CONFIG
from meshtune.components.model.source import ModelSource
from meshtune.components.model.structure import stored_tensors, tied_names
from meshtune.components.model.weights import by_layer, fingerprint, initial_weights, source_keys
from meshtune.components.parallel.mesh import Mesh
from meshtune.components.run.folder import RunFolder, usable_path

logger = logging.getLogger(__name__)


def export_checkpoint(
    path: Path, output: Path, merge: bool, dtype_name: str | None, base_model: str | None, trust_remote_code: bool
) -> None:
    path, output = usable_path(path, "The checkpoint"), usable_path(output, "--output")
    with explaining_os_errors():
        if output.exists() and not (output.is_dir() and not any(output.iterdir())):
            raise UserError(f"--output: {output} exists already. Name a new folder.")
        parent = next(parent for parent in output.resolve().parents if parent.exists())
        try:
            TemporaryDirectory(dir=parent).cleanup()
        except OSError as error:
            raise UserError(f"--output: cannot write to {parent}: {error.strerror}. Name another folder.") from None
        folder, manifest = open_checkpoint(path, Mesh(torch.device("cpu")))
    write_model(folder, manifest, output, trust_remote_code, merge, dtype_name, base_model)
    logger.info("Step %d is in %s.", manifest.step, output)


def write_model(
    folder: Path,
    manifest: Manifest,
    output: Path,
    trust_remote_code: bool,
    merge: bool,
    dtype_name: str | None = None,
    base_model: str | None = None,
) -> None:
    peft = PeftConfig.model_validate(manifest.config["peft"]) if manifest.config["peft"] else None
    if manifest.adapter_settings is not None:
        peft = lora.StoredLora(**manifest.config["peft"], others=manifest.adapter_settings)
    if merge and peft is None:
        raise UserError(f"--merge: {folder} has no LoRA adapter. Leave the option out.")

    saved = ModelSource.open(
        ModelConfig(pretrained_model_name_or_path=str(folder / "model"), trust_remote_code=trust_remote_code)
    )
    if (manifest.config.get("method") or {}).get("name") == "reward":
        saved = saved.as_reward_model(saved.dtype)
    dtype = getattr(torch, dtype_name) if dtype_name else saved.dtype
    model = build_empty(saved)
    stock_ties = tied_names(model)
    lora.add_adapters(model, peft)
    tensors, reader = dict(stored_tensors(model)), Reader(folder)
    stored = reader.described()
    is_adapter = peft is not None and not merge
    names = [name for name, tensor in tensors.items() if not is_adapter or tensor.requires_grad]

    frozen: dict[str, Tensor] = {}
    is_moved_adapter = manifest.adapter and base_model and Path(base_model, ADAPTER_CONFIG).is_file()
    adapter = base_model if is_moved_adapter else manifest.adapter
    manifest = replace(manifest, base_model=base_model if base_model and not is_moved_adapter else manifest.base_model)
    section = manifest.config["model"] | {"trust_remote_code": trust_remote_code, "revision": manifest.base_commit}
    if manifest.base_model:
        section |= {"pretrained_model_name_or_path": manifest.base_model, "config": None}
    if adapter:
        section |= {"pretrained_model_name_or_path": adapter, "base_model": manifest.base_model, "revision": None}
    if any(weight_key(name) not in stored for name in names):
        own_tokenizer = {"tokenizer": str(folder / "model") if saved.tokenizer else None}
        source = _base_model(ModelConfig.model_validate(section | own_tokenizer), manifest)
        source = source.resized(saved.vocab_size)
        source = source.as_reward_model(saved.dtype) if saved.has_scalar_head else source
        shapes, seed = {name: tensor.shape for name, tensor in tensors.items()}, manifest.config["seed"]
        # These are views of the mapped files, so they take no memory until they are read.
        initial = lora.with_adapter_weights(model, initial_weights(source, seed, peft=peft), stock_ties, shapes, seed)
        frozen = {name: tensor for name, tensor in initial if weight_key(name) not in stored}

    def read(layer: Iterable[str]) -> dict[str, Tensor]:
        found = {
            name: torch.empty_like(stored[weight_key(name)], device="cpu")
            for name in layer
            if weight_key(name) in stored
        }
        reader.load({weight_key(name): Pieces.whole(tensor) for name, tensor in found.items()})
        found |= {name: frozen.pop(name) for name in layer if name not in found}
        found = lora.merged(model, found) if merge else found
        return {name: tensor.to(export.stored_dtype(model, name, tensor, dtype)) for name, tensor in found.items()}

    if manifest.commits is None and not isinstance(section["config"], dict):
        assets, keys = _from_the_source(saved, model, ModelConfig.model_validate(section))
        manifest = replace(manifest, source_keys=keys)
    else:
        assets = Assets(saved, model)
    layers, metrics = map(read, by_layer(names).values()), RunFolder(folder).metrics.read_bytes()
    export.write(output.resolve(), layers, assets, dtype, None if merge else peft, manifest, metrics)


def _from_the_source(saved: ModelSource, model: PreTrainedModel, section: ModelConfig) -> tuple[Assets, dict[str, str]]:
    """For a checkpoint of the first release, whose `model/` has only what `save_pretrained` wrote."""
    with suppress(UserError):
        source = ModelSource.open(section)
        theirs, ours = source.tokenizer, saved.tokenizer
        has_same_tokenizer = theirs is ours if theirs is None or ours is None else tokenizes_alike(theirs, ours)
        if type(source.config) is type(saved.config) and has_same_tokenizer:
            keys = {}
            with suppress(UserError):  # Without a commit, weights that have left the cache are not downloaded for this.
                keys = source_keys(replace(source, home=source.home and replace(source.home, commit=None)))
            source = replace(source, config=saved.config, weights=saved.weights)
            return Assets(source, model, getattr(ours, "chat_template", None)), keys
    logger.warning(
        "This checkpoint is from a release that did not keep the source's files, and the source is gone or changed. "
        "The export has no processor files, and transformers 4 may misread it. --base-model names the source."
    )
    return Assets(saved, model), {}


def _base_model(section: ModelConfig, manifest: Manifest) -> ModelSource:
    hint = "The checkpoint lacks its frozen weights; --base-model names the model that has them."
    try:
        source = ModelSource.open(section, manifest.commits if manifest.adapter else None)
    except UserError as error:
        raise UserError(f"{error} {hint}") from None
    if fingerprint(source) != manifest.model_fingerprint:
        name = f"'{source.name}'" + (f" with {source.adapter}" if source.adapter else "")
        raise UserError(f"{name} is not the model that this run started from. {hint}")
    return source
