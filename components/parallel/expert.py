"""Expert parallelism: each rank holds a run of every layer's experts, and the tokens travel to them and back.

No token is dropped, so the sizes of the two exchanges differ from pass to pass. The ranks of a tensor-parallel group
hold the same tokens, and each sends its share of them.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.functional import pad

from meshtune.components.config.distributed import divisors
from meshtune.components.device import collectives
from meshtune.components.errors import UserError
from meshtune.components.model.patching import experts as grouped
from meshtune.components.model.patching.wrappers import Change, called_by, viewing_parameters
from meshtune.components.model.structure import expert_count, fused_experts, set_tensor, unwrapped
from meshtune.components.parallel.tensor import cut_parameter, local_view
from meshtune.components.parallel.tensor_styles import Cut

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From the tokens, the experts that each has chosen and their weights, to the tokens' outputs."""


def check_experts_divide(model: nn.Module, size: int) -> None:
    if size == 1:
        return
    counts = {expert_count(layer) for layer in fused_experts(model).values()}
    # A frozen model, such as a teacher, runs on the mesh of the one that trains, and need not have experts too.
    if not counts and any(weight.requires_grad for weight in model.parameters()):
        raise UserError(
            "distributed.ep_size: this model has no experts, or none on transformers' shared experts interface. "
            "Use distributed.ep_size=1."
        )
    for count in (count for count in counts if count % size):
        raise UserError(
            f"distributed.ep_size={size} does not divide the {count} experts. Use one of: {divisors(count)}."
        )


def apply_expert_parallel(model: nn.Module, mesh: DeviceMesh, tp_group: ProcessGroup | None) -> None:
    for layer in fused_experts(model).values():
        count = expert_count(layer)
        views = {name: _distribute(layer, name, count, mesh) for name, _ in list(layer.named_parameters())}
        vars(unwrapped(layer))["num_experts"] = count // mesh.size()
        grouped.fuse(layer)  # peft's own forward takes its adapters to be whole.
        viewing_parameters(layer, views)
        called_by(layer, partial(_dispatch, count, mesh.get_group()))
        if tp_group is not None:
            called_by(layer, partial(_on_token_shares, tp_group))


def _distribute(layer: nn.Module, name: str, count: int, mesh: DeviceMesh) -> Change:
    """Returns how the forward pass is to see the parameter."""
    weight = layer.get_parameter(name)
    if weight.ndim < 2:  # Such as a norm that all experts share.
        shared = DTensor.from_local(weight.detach(), mesh, [Replicate()], run_check=False)
        set_tensor(layer, name, nn.Parameter(shared, weight.requires_grad))
        return lambda shared: collectives.sum_gradient(shared.to_local(), mesh.get_group())  # type: ignore[attr-defined]
    # The experts take turns in the columns of peft's second factor.
    cut = Cut(1, parts=weight.shape[1] // count) if "lora_B" in name else Cut(0)
    set_tensor(layer, name, cut_parameter(weight, cut, mesh))
    return partial(local_view, cut=cut)


def _dispatch(
    count: int, group: ProcessGroup, own: Experts, hidden: Tensor, choices: Tensor, weights: Tensor
) -> Tensor:
    order, wanted = grouped.rows_by_expert(choices, count)
    coming = torch.empty_like(wanted)
    dist.all_to_all_single(coming, wanted, group=group)
    sent, received = torch.stack([wanted, coming]).view(2, group.size(), -1).sum(2).tolist()
    rows = collectives.exchange(hidden[order // choices.shape[1]], group, sent, received)

    owners = torch.arange(count, device=hidden.device) % (count // group.size())
    owners = owners.repeat_interleave(coming, output_size=len(rows))[:, None]
    if not len(rows):  # A row of zeros keeps this rank in the collectives of the backward pass.
        rows, owners = pad(rows, (0, 0, 0, 1)), pad(owners, (0, 0, 0, 1))
    outputs = own(rows, owners, rows.new_ones(owners.shape))[: sum(received)]
    return grouped.weighted_sum(collectives.exchange(outputs, group, received, sent), order, weights)


def _on_token_shares(group: ProcessGroup, forward: Experts, *inputs: Tensor) -> Tensor:
    tokens = len(inputs[0])
    shares = (collectives.split(pad(tensor, (0, 0, 0, -tokens % group.size())), group, 0) for tensor in inputs)
    return collectives.gather_for_same_work(forward(*shares), group, 0)[:tokens]
