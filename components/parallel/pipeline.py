"""The pipelined step. torch.distributed.pipelining orders the passes and moves the hidden states."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe, ScheduleInterleaved1F1B
from torch.nn.functional import pad

from meshtune.components.data.batching.micro_batch import MicroBatch
from meshtune.components.model.language_model import Objective
from meshtune.components.model.patching.stages import Stage
from meshtune.components.parallel.context import LocalShare
from meshtune.components.parallel.pipeline_split import Pipeline
from meshtune.components.parallel.sharder import Sharder
from meshtune.components.parallel.step import Step

_SCHEDULES: dict[str, Any] = {"1f1b": Schedule1F1B, "gpipe": ScheduleGPipe, "interleaved1f1b": ScheduleInterleaved1F1B}


class PipelinedStep(Step):
    """A schedule fixes its shapes and its number of micro-batches, so each step gets a new one.

    Building it takes 1 to 3 ms of CPU time, and an interleaved one about 20 ms at 64 micro-batches.
    """

    def __init__(self, sharder: Sharder, local_share: LocalShare, pipeline: Pipeline, schedule: str) -> None:
        super().__init__(sharder, local_share)
        self._pipeline, self._schedule = pipeline, schedule
        mesh, holders = sharder.mesh, pipeline.holders
        self._group = mesh.across_stages(tuple(range(mesh.pp_size)))
        # Every rank takes part in making each group, also one that it is not in.
        shared = [name for name in sharder.trained_names if len(holders[name]) > 1]
        groups = {name: mesh.across_stages(holders[name]) for name in shared}
        self._shared = {name: group for name, group in groups.items() if name in sharder.trainable}

    def _after_backward(self) -> None:
        super()._after_backward()
        for name, group in self._shared.items():
            dist.all_reduce(self._sharder.trainable[name].grad, group=group)

    def _run(self, micro_batches: Sequence[MicroBatch], scale: float | None, objective: Objective) -> list[Tensor]:
        mesh, count = self._sharder.mesh, len(micro_batches)
        own = self._pipeline.stages_of(mesh.pp_rank)
        # Only what is sent is padded to the step's longest micro-batch, never what is computed.
        tokens = math.ceil(max(map(len, micro_batches)) / (mesh.cp_size * own[0].token_shards))
        width = own[0].outputs.streams * self._sharder.model.model.config.get_text_config().hidden_size
        hidden = torch.empty(tokens * width, dtype=self._sharder.dtype, device="meta", requires_grad=True)
        loss, nothing = torch.empty((), device="meta", requires_grad=True), torch.zeros(count, device=mesh.device)

        losses: list[Tensor] = []

        def forward(stage: Stage, received: Tensor, index: int) -> Tensor:
            share = self._local_share(micro_batches[index])
            output = self._sharder.module(*share, objective, stage, received if stage.index else None)
            if stage.is_last:
                losses.append(output.detach())
            else:
                assert output.numel() <= len(hidden), "the hidden states are wider than on the model's small copy"
                output = pad(output.flatten().to(hidden.dtype), (0, len(hidden) - output.numel()))
            if torch.is_grad_enabled():
                # A stage whose weights are all frozen is still sent gradients. And since the passes of micro-batches
                # overlap, the sharder is told which one this is when its backward pass starts.
                output.requires_grad_().register_hook(lambda _: self._sharder.before_micro_batch(index == count - 1))
            return output

        stages = [
            PipelineStage(
                _StageModule(partial(forward, stage)),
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
        return losses


class _StageModule(nn.Module):
    """It does not hold the sharded model as a child, so the schedule leaves gradient reduction to the sharder."""

    def __init__(self, run: Callable[[Tensor, int], Tensor]) -> None:
        super().__init__()
        self._run = run

    def forward(self, received: Tensor, number: Tensor) -> Tensor:
        return self._run(received, int(number))
