"""From a stock model on the meta device to a sharded one, in one fixed order."""

from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from meshtune.components.config.distributed import DistributedConfig
from meshtune.components.model.language_model import LanguageModel
from meshtune.components.model.structure import blocks, stored_tensors
from meshtune.components.parallel.fsdp2 import Fsdp2Sharder
from meshtune.components.parallel.mesh import Mesh
from meshtune.components.parallel.sharder import Sharder


def parallelize(model: LanguageModel, config: DistributedConfig, mesh: Mesh, dtype: torch.dtype) -> Sharder:
    shapes = {name: tensor.shape for name, tensor in stored_tensors(model.model)}
    if config.activation_checkpointing:
        _checkpoint_activations(model.model)
    if mesh.devices is None:
        return Sharder(model, mesh, shapes)
    return Fsdp2Sharder(model, mesh, shapes, dtype)


def needs_process_group(config: DistributedConfig, dtype: torch.dtype) -> bool:
    """Even a lone process uses a sharder for bf16, so that its rounding is that of every other layout."""
    return dtype != torch.float32


def _checkpoint_activations(model: nn.Module) -> None:
    # A wrapper module would put its own name into every parameter's.
    for block in blocks(model).values():
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
