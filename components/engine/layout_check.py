"""Trying a layout on a small copy of the model, on the real ranks, so that one that is not exact never trains."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from meshtune.components.config.distributed import DistributedConfig
from meshtune.components.data.batching.micro_batch import MicroBatch
from meshtune.components.engine.miniature import Gradients, gradients_of
from meshtune.components.engine.probe import Probe
from meshtune.components.errors import UserError
from meshtune.components.model.language_model import ForwardPath, LanguageModel
from meshtune.components.model.patching.stages import Stage
from meshtune.components.model.settings import dropout_settings
from meshtune.components.model.structure import UnsupportedModelError, fused_experts
from meshtune.components.parallel import shards
from meshtune.components.parallel.expert import check_experts_divide
from meshtune.components.parallel.mesh import Mesh
from meshtune.components.parallel.parallelize import split_the_work
from meshtune.components.parallel.pipeline_split import Pipeline
from meshtune.components.parallel.tensor_plan import choose_plan
from meshtune.components.parallel.tensor_styles import TpPlan

logger = logging.getLogger(__name__)


def check_layout(
    model: LanguageModel, config: DistributedConfig, mesh: Mesh, probe: Probe
) -> tuple[TpPlan, Pipeline | None]:
    """Choose the tensor-parallel plan and the stages, and refuse the layout unless each of its axes proves exact."""
    if mesh.tp_size == 1 and (config.sequence_parallel or config.use_hf_tp_plan or config.tp_plan):
        logger.info("With distributed.tp_size=1, sequence parallelism and the tensor-parallel plan have no effect.")
    skipping = [name for name in dropout_settings(model.model.config) if "layerdrop" in name]
    if skipping and mesh.world_size > mesh.tp_size:
        key = f"model.overrides.{skipping[0].partition('=')[0]}"
        raise UserError(f"With {skipping[0]}, ranks would skip different blocks. Set {key}=0.0.")
    check_experts_divide(model.model, mesh.ep_size)
    path = replace(model.path, compiled=False)  # Those kernels are tried apart, at the model's real sizes.
    if model.packings:
        probe.check_packing(path)
    trials = _Trials(probe, path, mesh)
    plan = choose_plan(model.model, config, trials.mismatch) if mesh.tp_size > 1 else {}
    if config.splits_sequence and (reason := trials.mismatch(plan, sequence_parallel=True)):
        raise UserError(f"Sequence parallelism would not be exact: {reason}. Use distributed.sequence_parallel=false.")
    axes = plan, config.splits_sequence, mesh.ep_size > 1
    if mesh.ep_size > 1 and (reason := trials.mismatch(*axes)):
        raise UserError(f"Expert parallelism would not be exact: {reason}. Use distributed.ep_size=1.")
    if mesh.cp_size > 1:
        reason = "this model runs one whole sample at a time"
        if model.path.flat:
            reason = trials.mismatch(*axes, context_parallel=True)
        if reason:
            raise UserError(f"Context parallelism would not be exact: {reason}. Use distributed.cp_size=1.")
    if mesh.pp_size == 1:
        return plan, None
    try:
        pipeline = Pipeline.of(model.model, config, probe.block_outputs(path))
        reason = trials.mismatch(*axes, mesh.cp_size > 1, pipeline.stages)
    except UnsupportedModelError as error:
        reason = str(error)
    if reason:
        raise UserError(f"Pipeline parallelism would not be exact: {reason}. Use distributed.pp_size=1.")
    logger.info("Pipeline (%s): %s.", config.pipeline.pp_schedule, pipeline)
    return plan, pipeline


class _Trials:
    def __init__(self, probe: Probe, path: ForwardPath, mesh: Mesh) -> None:
        self._probe, self._path, self._mesh = probe, path, mesh
        self._verdicts: dict[object, str | None] = {}

    def mismatch(
        self,
        plan: TpPlan,
        sequence_parallel: bool = False,
        expert_parallel: bool = False,
        context_parallel: bool = False,
        stages: tuple[Stage, ...] = (),
    ) -> str | None:
        def prepare(model: LanguageModel) -> Callable[[MicroBatch], Tensor]:
            local_share = split_the_work(model, self._mesh, plan, sequence_parallel, expert_parallel, context_parallel)

            def forward(batch: MicroBatch) -> Tensor:
                """One rank runs all the stages in turn, with nothing but the hidden states passing between them."""
                output: Any = None
                for stage in stages or (None,):
                    output = model(*local_share(batch), stage=stage, received=output)
                return output

            return forward

        layout = (frozenset(plan.items()), sequence_parallel, expert_parallel, context_parallel, stages)
        if layout not in self._verdicts:
            collect = partial(self._collect, expert_parallel=expert_parallel, context_parallel=context_parallel)
            reason = self._probe.mismatch(self._path, prepare, collect)
            # A fault may show on some ranks only, and all of them have to make the same choice.
            (any_differs,) = self._mesh.max(reason is not None)
            self._verdicts[layout] = (reason or "a small copy of the model differs") if any_differs else None
        return self._verdicts[layout]

    def _collect(
        self, model: LanguageModel, loss: Tensor, expert_parallel: bool, context_parallel: bool
    ) -> tuple[Tensor, Gradients]:
        mesh, found = self._mesh, gradients_of(model.model)
        prefixes = tuple(f"{name}." for name in fused_experts(model.model)) if expert_parallel else ()
        of_experts: dict[str, Any] = {name: found.pop(name) for name in list(found) if name.startswith(prefixes)}
        gradients = {name: shards.whole(gradient) for name, gradient in found.items()}
        for tensor in (loss, *gradients.values()) if context_parallel else ():
            dist.all_reduce(tensor, group=mesh.cp_group)
        # All ranks run the same samples, so the experts get each token several times.
        repeats = mesh.world_size // (mesh.tp_size * (mesh.cp_size if context_parallel else 1))
        gradients |= {name: mesh.sum(shards.among_zeros(part)) / repeats for name, part in of_experts.items()}
        return loss, gradients
