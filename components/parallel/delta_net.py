"""Gated DeltaNet under tensor parallelism: each rank runs the stock layer on its own heads.

The layer's convolution, and in some models one projection, hold [q | k | v] in unequal sizes. No placement describes
a cut of each part, so they are stored as plain consecutive shards, in their stock shape and order. The ranks swap
channels as they compute: the projection's output, and the convolution's small weight.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor, Shard

from meshtune.components.device import collectives
from meshtune.components.model.patching.wrappers import around, viewing_parameters
from meshtune.components.model.structure import unwrapped
from meshtune.components.parallel.tensor_styles import DELTA_NET_SIZES, convolution_of, features, is_linear


def run_on_own_heads(layer: nn.Module, group: ProcessGroup) -> None:
    """Call before the layer's parameters get their local views, which these then go on from."""
    sizes = vars(layer)
    parts = (sizes["key_dim"], sizes["key_dim"], sizes["value_dim"])
    ranks = torch.arange(group.size())
    wanted_by = torch.cat([ranks.repeat_interleave(part // group.size()) for part in parts]).view(group.size(), -1)
    own = wanted_by[group.rank()]
    order = own.argsort(stable=True)
    sent = own.bincount(minlength=group.size()).tolist()
    received = (wanted_by == group.rank()).sum(1).tolist()

    def own_heads(shard: Tensor, dim: int) -> Tensor:
        nonlocal order
        order = order.to(shard.device)
        by_rank = shard.movedim(dim, 0).index_select(0, order)
        return collectives.exchange(by_rank, group, sent, received).movedim(0, dim)

    for name, child in layer.named_children():
        if child is convolution_of(layer):
            views = {f"{name}.{key}": partial(own_heads, dim=0) for key, _ in child.named_parameters()}
            viewing_parameters(layer, dict(views))
            vars(child)["groups"] //= group.size()
        elif is_linear(child) and features(child)[1] == sum(parts) and _has_cut_output(child):
            around(child, output=partial(own_heads, dim=-1))
    for name in DELTA_NET_SIZES:
        sizes[name] //= group.size()


def _has_cut_output(linear: nn.Module) -> bool:
    weight = unwrapped(linear).weight
    return isinstance(weight, DTensor) and weight.placements == (Shard(0),)
