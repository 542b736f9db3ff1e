"""A run's weights and optimizer state under global names, which is what lets any layout load any other's."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from meshtune.components.checkpoint.staging import host_copies
from meshtune.components.checkpoint.storage import Pieces, Reader
from meshtune.components.optim.optimizer import group_values, with_group_values
from meshtune.components.parallel import shards
from meshtune.components.parallel.sharder import Sharder

_PLAIN = (bool, int, float, str, type(None))


def weight_key(name: str) -> str:
    return f"model/{name}"


def stored_names(sharder: Sharder) -> list[str]:
    """Trained weights and buffers. Frozen weights come from the source model again."""
    return [
        name for name, tensor in sharder.tensors.items() if tensor.requires_grad or not isinstance(tensor, nn.Parameter)
    ]


def snapshot(sharder: Sharder, optimizer: Optimizer, share: set[str]) -> tuple[dict[str, Pieces], dict[str, Any]]:
    """Host copies of the tensors that this rank has to write, and the optimizer's values that are no tensors.

    `share` is the rank's `staging.own_share`.
    """
    tensors, values = {}, {}
    for name in stored_names(sharder):
        if name in share if name in sharder.trainable else sharder.answers_for(name):
            tensors[weight_key(name)] = _pieces(sharder, name, sharder.tensors[name])
    for name, shard in sharder.trainable.items():
        for slot, value in optimizer.state.get(shard, {}).items():
            key = f"optimizer/{name}/{slot}"
            if not isinstance(value, Tensor):
                values[key] = value
            elif _is_per_element(value, shard.shape):
                if weight_key(name) in tensors:
                    tensors[key] = _pieces(sharder, name, value)
            elif sharder.is_first_holder(name) and sharder.mesh.rank % sharder.mesh.ranks_per_stage == 0:
                tensors[key] = Pieces.whole(value)
    values |= {f"group/{key}": value for key, value in group_values(optimizer).items() if isinstance(value, _PLAIN)}
    if sharder.mesh.pp_size > 1:  # Rank 0 writes them for all stages.
        values = {key: value for of_rank in sharder.mesh.share(values) for key, value in of_rank.items()}
    return host_copies(tensors, sharder.mesh.device), values


def has_finite_weights(sharder: Sharder) -> bool:
    """On this rank."""
    ends = [end for shard in sharder.trainable.values() if shard.numel() for end in torch.aminmax(shard.detach())]
    return not ends or bool(torch.stack(ends).isfinite().all())


def restore(sharder: Sharder, optimizer: Optimizer, reader: Reader, values: dict[str, Any]) -> None:
    """The state is built from what is stored. The usual way, a dummy step, would count as a real one."""
    tensors = {weight_key(name): _pieces(sharder, name, sharder.tensors[name]) for name in stored_names(sharder)}
    state: dict[str, dict[str, Any]] = {name: {} for name in sharder.trainable}
    groups = optimizer.state_dict()["param_groups"]
    for key, stored in (reader.described() | values).items():
        kind, _, path = key.partition("/")
        name, _, slot = path.rpartition("/")
        if kind == "group":
            groups = [with_group_values(group, {slot: stored}) for group in groups]
        if kind != "optimizer" or name not in state:
            continue
        if not isinstance(stored, Tensor):
            state[name][slot] = stored
        elif _is_per_element(stored, sharder.shapes[name]):
            state[name][slot] = torch.zeros_like(sharder.trainable[name], dtype=stored.dtype)
            tensors[key] = _pieces(sharder, name, state[name][slot])
        else:
            state[name][slot] = torch.zeros_like(stored, device="cpu")
            tensors[key] = Pieces.whole(state[name][slot])
    reader.load(tensors)
    # A user's optimizer may have put the weights in several groups, and in any order.
    by_weight = {sharder.trainable[name]: slots for name, slots in state.items() if slots}
    in_order = [weight for group in optimizer.param_groups for weight in group["params"]]
    numbered = {index: by_weight[weight] for index, weight in enumerate(in_order) if weight in by_weight}
    optimizer.load_state_dict({"state": numbered, "param_groups": groups})
    sharder.after_update()


def restore_weights(sharder: Sharder, reader: Reader) -> None:
    """Those that the checkpoint has."""
    stored = reader.described()
    own = {weight_key(name): _pieces(sharder, name, tensor) for name, tensor in sharder.tensors.items()}
    reader.load({key: pieces for key, pieces in own.items() if key in stored})
    sharder.after_update()


def _is_per_element(value: Tensor, weight_shape: torch.Size) -> bool:
    return value.shape == weight_shape and value.ndim > 0


def _pieces(sharder: Sharder, name: str, values: Tensor) -> Pieces:
    """`values` are split as the weight `name` is."""
    weight, shape, local = sharder.tensors[name], sharder.shapes[name], shards.local(values)
    if local.numel() == 0:
        return Pieces(shape, {})
    offsets = [side.start for side in shards.box(weight)]
    if weight.ndim == len(shape):
        return Pieces(shape, {torch.Size(offsets): local})
    # A fused weight is viewed as [..., parts, size, ...]. In the stock shape, each part is a box of its own.
    dim = next(dim for dim, size in enumerate(shape) if size != weight.shape[dim])
    parts = {}
    for index, part in enumerate(local.unbind(dim), start=offsets[dim]):
        start = index * weight.shape[dim + 1] + offsets[dim + 1]
        parts[torch.Size([*offsets[:dim], start, *offsets[dim + 2 :]])] = part
    return Pieces(shape, parts)
