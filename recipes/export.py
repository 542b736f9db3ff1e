"""`meshtune export`: any checkpoint to a Hugging Face folder, in one process."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from meshtune.components.checkpoint import export
from meshtune.components.checkpoint.resume import open_checkpoint
from meshtune.components.checkpoint.state import weight_key
from meshtune.components.checkpoint.storage import Pieces, Reader
from meshtune.components.config.schema import ModelConfig, PeftConfig
from meshtune.components.errors import UserError
from meshtune.components.model import lora
from meshtune.components.model.build import build_empty
from meshtune.components.model.source import ModelSource
from meshtune.components.model.structure import stored_tensors, tied_names
from meshtune.components.model.weights import by_layer, fingerprint, initial_weights
from meshtune.components.parallel.mesh import Mesh

logger = logging.getLogger(__name__)


def export_checkpoint(
    path: Path, output: Path, merge: bool, dtype_name: str | None, base_model: str | None, trust_remote_code: bool
) -> None:
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise UserError(f"--output: {output} exists already. Name a new folder.")
    folder, manifest = open_checkpoint(path, Mesh(torch.device("cpu")))
    peft = PeftConfig.model_validate(manifest.config["peft"]) if manifest.config["peft"] else None
    if merge and peft is None:
        raise UserError(f"--merge: {folder} has no LoRA adapter. Leave the option out.")

    saved = ModelSource.open(
        ModelConfig(pretrained_model_name_or_path=str(folder / "model"), trust_remote_code=trust_remote_code)
    )
    dtype = getattr(torch, dtype_name) if dtype_name else saved.dtype
    model = build_empty(saved)
    stock_ties = tied_names(model)
    lora.add_adapters(model, peft)
    tensors, reader = dict(stored_tensors(model)), Reader(folder)
    stored = reader.described()
    is_adapter = peft is not None and not merge
    names = [name for name, tensor in tensors.items() if not is_adapter or tensor.requires_grad]

    frozen: dict[str, Tensor] = {}
    manifest = replace(manifest, base_model=base_model or manifest.base_model)
    if any(weight_key(name) not in stored for name in names):
        section = manifest.config["model"] | {"tokenizer": str(folder / "model") if saved.tokenizer else None}
        section |= {"pretrained_model_name_or_path": manifest.base_model, "trust_remote_code": trust_remote_code}
        source = _base_model(ModelConfig.model_validate(section), manifest.model_fingerprint)
        shapes, seed = {name: tensor.shape for name, tensor in tensors.items()}, manifest.config["seed"]
        # These are views of the mapped files, so they take no memory until they are read.
        frozen = dict(lora.with_adapter_weights(model, initial_weights(source, seed), stock_ties, shapes, seed))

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

    layers, assets = map(read, by_layer(names).values()), export.Assets.of(saved, model)
    export.write(output.resolve(), layers, assets, dtype, None if merge else peft, manifest, folder / "metrics.jsonl")
    logger.info("Step %d is in %s.", manifest.step, output)


def _base_model(section: ModelConfig, expected_fingerprint: str) -> ModelSource:
    hint = "The checkpoint lacks its frozen weights; --base-model names the model that has them."
    try:
        source = ModelSource.open(section)
    except UserError as error:
        raise UserError(f"{error} {hint}") from None
    if fingerprint(source) != expected_fingerprint:
        raise UserError(f"'{source.weights}' is not the model that this run started from. {hint}")
    return source
