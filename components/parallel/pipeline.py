"""The pipelined step. torch.distributed.pipelining orders the passes and moves the hidden states."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe, ScheduleInterleaved1F1B
from torch.nn.functional import pad

from meshtune.components.data.batching.micro_batch import MicroBatch
from meshtune.components.model.patching.stages import Stage
from meshtune.components.parallel.pipeline_split import Pipeline
from meshtune.components.parallel.sharder import Sharder
from meshtune.components.parallel.step import evaluating, total_loss

_SCHEDULES: dict[str, Any] = {"1f1b": Schedule1F1B, "gpipe": ScheduleGPipe, "interleaved1f1b": ScheduleInterleaved1F1B}


class PipelinedStep:
    """A schedule fixes its shapes and its number of micro-batches, so each step gets a new one."""

    def __init__(self, sharder: Sharder, pipeline: Pipeline, schedule: str, dtype: torch.dtype) -> None:
        self._sharder, self._pipeline, self._schedule, self._dtype = sharder, pipeline, schedule, dtype
        mesh, holders = sharder.mesh, pipeline.holders
        self._group = mesh.across_stages(tuple(range(mesh.pp_size)))
        # Every rank takes part in making each group, also one that it is not in.
        shared = [name for name in sharder.trained_names if len(holders[name]) > 1]
        groups = {name: mesh.across_stages(holders[name]) for name in shared}
        self._shared = {name: group for name, group in groups.items() if name in sharder.trainable}

    def forward_backward(self, micro_batches: Sequence[MicroBatch], scale: float) -> Tensor:
        self._sharder.before_passes(scale)
        loss = self._run(micro_batches, scale)
        self._sharder.after_backward()
        for name, group in self._shared.items():
            dist.all_reduce(self._sharder.trainable[name].grad, group=group)
        return loss

    def evaluate(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        with evaluating(self._sharder):
            return self._run(micro_batches, None)

    def _run(self, micro_batches: Sequence[MicroBatch], scale: float | None) -> Tensor:
        mesh, count = self._sharder.mesh, len(micro_batches)
        own = self._pipeline.stages_of(mesh.pp_rank)
        # Only what is sent is padded to the step's longest micro-batch, never what is computed.
        tokens = math.ceil(max(map(len, micro_batches)) / (mesh.cp_size * own[0].token_shards))
        width = own[0].outputs.streams * self._sharder.model.model.config.get_text_config().hidden_size
        hidden = torch.empty(tokens * width, dtype=self._dtype, device="meta", requires_grad=True)
        loss, nothing = torch.empty((), device="meta", requires_grad=True), torch.zeros(count, device=mesh.device)

        losses: list[Tensor] = []
        stages = [
            PipelineStage(
                _StageModule(self._sharder, stage, micro_batches, len(hidden), self._dtype, losses),
                stage.index,
                len(self._pipeline.stages),
                mesh.device,
                input_args=hidden if stage.index else nothing[:1],
                output_args=loss if stage.is_last else hidden,
                group=self._group,
            )
            for stage in own
        ]
        scaled = None if scale is None else lambda loss_sum, _: loss_sum * scale
        schedule = _SCHEDULES[self._schedule](stages if len(own) > 1 else stages[0], count, scaled, scale_grads=False)
        inputs = [nothing] if mesh.pp_rank == 0 else []
        schedule.step(*inputs, target=nothing, number=torch.arange(count), return_outputs=False)
        return total_loss(losses, mesh)


class _StageModule(nn.Module):
    """It does not hold the sharded model as a child, so the schedule leaves gradient reduction to the sharder."""

    def __init__(
        self,
        sharder: Sharder,
        stage: Stage,
        batches: Sequence[MicroBatch],
        size: int,
        dtype: torch.dtype,
        losses: list[Tensor],
    ) -> None:
        super().__init__()
        self._sharder, self._stage, self._batches = sharder, stage, batches
        self._size, self._dtype, self._losses = size, dtype, losses

    def forward(self, received: Tensor, number: Tensor) -> Tensor:
        stage, index = self._stage, int(number)
        output = self._sharder.module(self._batches[index], stage, received if stage.index else None)
        if stage.is_last:
            self._losses.append(output.detach())
        else:
            assert output.numel() <= self._size, "the hidden states are wider than on the model's small copy"
            output = pad(output.flatten().to(self._dtype), (0, self._size - output.numel()))
        if torch.is_grad_enabled():
            # A stage whose weights are all frozen is still sent gradients. And since the passes of micro-batches
            # overlap, the sharder is told which one this is when its backward pass starts.
            is_last = index == len(self._batches) - 1
            output.requires_grad_().register_hook(lambda _: self._sharder.before_micro_batch(is_last))
        return output
