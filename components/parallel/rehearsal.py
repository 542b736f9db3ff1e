"""Trying a layout on a small copy of the model, on the real ranks, so that one that is not exact never trains."""

import logging
from functools import partial

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshtune.components.config.distributed import DistributedConfig
from meshtune.components.errors import UserError
from meshtune.components.model.language_model import ForwardPath, LanguageModel
from meshtune.components.model.probe import Gradients, Probe, local_gradients
from meshtune.components.parallel.mesh import Mesh
from meshtune.components.parallel.parallelize import split_the_work
from meshtune.components.parallel.tensor_plan import Plan, choose_plan

logger = logging.getLogger(__name__)


def rehearse(model: LanguageModel, config: DistributedConfig, mesh: Mesh, probe: Probe) -> Plan:
    """Choose the tensor-parallel plan, and refuse the layout unless each of its axes proves exact."""
    if mesh.tp_size == 1 and (config.sequence_parallel or config.use_hf_tp_plan or config.tp_plan):
        logger.info("With distributed.tp_size=1, sequence parallelism and the tensor-parallel plan have no effect.")
    stage = _Stage(probe, model.path, mesh)
    plan = choose_plan(model.model, config, stage.objection) if mesh.tp_size > 1 else {}
    if config.splits_sequence and (reason := stage.objection(plan, sequence_parallel=True)):
        raise UserError(f"Sequence parallelism would not be exact: {reason}. Use distributed.sequence_parallel=false.")
    if mesh.cp_size > 1:
        reason = "this model runs one whole sample at a time"
        if model.path.flat:
            reason = stage.objection(plan, config.splits_sequence, context_parallel=True)
        if reason:
            raise UserError(f"Context parallelism would not be exact: {reason}. Use distributed.cp_size=1.")
    return plan


class _Stage:
    def __init__(self, probe: Probe, path: ForwardPath, mesh: Mesh) -> None:
        self._probe, self._path, self._mesh = probe, path, mesh
        self._verdicts: dict[object, str | None] = {}

    def objection(self, plan: Plan, sequence_parallel: bool = False, context_parallel: bool = False) -> str | None:
        layout = (frozenset(plan.items()), sequence_parallel, context_parallel)
        if layout not in self._verdicts:
            reason = self._probe.objection(
                self._path,
                lambda model: split_the_work(model, self._mesh, plan, sequence_parallel, context_parallel),
                partial(self._collect, context_parallel=context_parallel),
            )
            # A fault may show on some ranks only, and all of them have to make the same choice.
            (anyone_objects,) = self._mesh.max(reason is not None)
            self._verdicts[layout] = (reason or "a small copy of the model differs") if anyone_objects else None
        return self._verdicts[layout]

    def _collect(self, model: LanguageModel, loss: Tensor, context_parallel: bool) -> tuple[Tensor, Gradients]:
        gradients = {
            name: gradient.full_tensor() if isinstance(gradient, DTensor) else gradient
            for name, gradient in local_gradients(model).items()
        }
        for tensor in (loss, *gradients.values()) if context_parallel else ():
            dist.all_reduce(tensor, group=self._mesh.cp_group)
        return loss, gradients
