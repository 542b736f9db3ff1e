"""The ranks of a run, and the groups that they form."""

from dataclasses import asdict, dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from meshtune.components.config.distributed import DistEnvConfig, DistributedConfig, ParallelDims
from meshtune.components.errors import UserError, first_line
from meshtune.components.launch import process

T = TypeVar("T")


@dataclass(frozen=True)
class Mesh(ParallelDims):
    """Ranks are numbered as (pp, dp, cp, tp), so that the axis that talks most stays inside a node.

    Parameters see the ranks of one stage as (replicate, shard, tp): their first two axes together are dp x cp.
    Experts see the same ranks as (replicate, shard, ep).
    Each view is built once, on first use.
    """

    device: torch.device
    rank: int = 0
    devices: DeviceMesh | None = None
    """None in a lone process that needs no process group."""
    timeout: timedelta | None = None
    _stage_groups: dict[tuple[int, ...], dist.ProcessGroup] = field(default_factory=dict)

    @property
    def pp_rank(self) -> int:
        return self.rank // self.ranks_per_stage

    @property
    def dp_rank(self) -> int:
        return self.rank // (self.cp_size * self.tp_size) % self.dp_size

    @cached_property
    def tp(self) -> DeviceMesh:
        assert self.devices is not None
        return self.devices["tp"]

    @cached_property
    def sharding(self) -> DeviceMesh:
        assert self.devices is not None
        return self.devices["replicate", "shard"] if self.replicate_size > 1 else self.devices["shard"]

    @cached_property
    def ep(self) -> DeviceMesh:
        return self._expert_devices["ep"]

    @cached_property
    def expert_sharding(self) -> DeviceMesh:
        devices = self._expert_devices
        return devices["replicate", "shard"] if self.expert_replicate_size > 1 else devices["shard"]

    @cached_property
    def _expert_devices(self) -> DeviceMesh:
        assert self.timeout is not None
        axes = {"replicate": self.expert_replicate_size, "shard": self.expert_shard_size, "ep": self.ep_size}
        return _device_mesh(self.device, self.pp_size, axes, self.timeout)

    @cached_property
    def cp_group(self) -> dist.ProcessGroup:
        return self._own_group(torch.arange(self.world_size).view(-1, self.cp_size, self.tp_size).mT.flatten(0, 1))

    @cached_property
    def gradient_group(self) -> dist.ProcessGroup:
        return self._own_group(torch.arange(self.world_size).view(self.pp_size, -1, self.tp_size).mT.flatten(0, 1))

    @cached_property
    def stage_group(self) -> dist.ProcessGroup:
        return self._own_group(torch.arange(self.world_size).view(self.pp_size, -1))

    @cached_property
    def background_group(self) -> dist.ProcessGroup:
        """All ranks again, for a thread whose collectives must not get between those of training."""
        try:
            return dist.new_group(backend="gloo", timeout=self.timeout)
        except RuntimeError as error:
            raise UserError(
                f"Saving checkpoints needs the ranks to connect through gloo, which failed: {first_line(error)} "
                "Set GLOO_SOCKET_IFNAME to the network interface between the nodes, such as eth0."
            ) from None

    def across_stages(self, pp_ranks: tuple[int, ...]) -> dist.ProcessGroup:
        """This rank's counterparts on those pipeline ranks."""
        if pp_ranks not in self._stage_groups:
            ranks = torch.arange(self.world_size).view(self.pp_size, -1)
            self._stage_groups[pp_ranks] = self._own_group(ranks[list(pp_ranks)].T)
        return self._stage_groups[pp_ranks]

    def _own_group(self, ranks: Tensor) -> dist.ProcessGroup:
        """Each row of `ranks` becomes a group. Every rank has to ask at the same point."""
        return dist.new_subgroups_by_enumeration(ranks.tolist(), self.timeout)[0]

    def sum(self, tensor: Tensor) -> Tensor:
        """Over all ranks, in place."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def total(self, tensor: Tensor) -> Tensor:
        """The sum of something that the ranks of a tensor-parallel group hold alike, and that counts once."""
        return self.sum(tensor) / self.tp_size

    def max(self, *values: float) -> list[float]:
        """Each value's largest over all ranks. This is also how ranks agree on a decision."""
        if self.world_size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def share(self, value: T) -> list[T]:
        """Every rank's value."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def barrier(self) -> None:
        self.max(0)

    def __str__(self) -> str:
        axes = {"pp": self.pp_size, "dp": self.dp_size, "cp": self.cp_size, "tp": self.tp_size}
        layout = " x ".join(f"{axis} {size}" for axis, size in axes.items() if size > 1) or "one process"
        layout += f" with ep {self.ep_size}" if self.ep_size > 1 else ""
        return f"{layout} on {self.device.type}"


def local_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    local_ranks, gpus = process.local_world_size(), torch.cuda.device_count()
    if local_ranks > gpus:
        raise UserError(
            f"{local_ranks} ranks were started on a node with {gpus} GPU(s). Use --nproc-per-node {gpus}, "
            "or set CUDA_VISIBLE_DEVICES= (empty) to run them on the CPU."
        )
    torch.cuda.set_device(process.local_rank())
    return torch.device("cuda", process.local_rank())


def build_mesh(config: DistributedConfig, env: DistEnvConfig, device: torch.device) -> Mesh:
    dims = config.dims(world_size := process.world_size())
    if world_size == 1 and config.strategy != "megatron_fsdp":  # That needs a process group even in a lone process.
        return Mesh(device)

    timeout = timedelta(minutes=env.timeout_minutes)
    if not dist.is_initialized():
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            timeout=timeout,
            store=dist.HashStore() if world_size == 1 else None,
            rank=process.rank(),
            world_size=world_size,
            device_id=device if device.type == "cuda" else None,
        )
    axes = {"replicate": dims.replicate_size, "shard": dims.shard_size, "tp": dims.tp_size}
    return Mesh(device, process.rank(), _device_mesh(device, dims.pp_size, axes, timeout), timeout, **asdict(dims))


def _device_mesh(device: torch.device, pp_size: int, of_a_stage: dict[str, int], timeout: timedelta) -> DeviceMesh:
    axes = ({"pp": pp_size} if pp_size > 1 else {}) | of_a_stage
    devices = init_device_mesh(device.type, tuple(axes.values()), mesh_dim_names=tuple(axes))
    for group in devices.get_all_groups():
        group.set_timeout(timeout)  # They do not inherit the world's.
    return devices
