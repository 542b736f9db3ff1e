"""What every sharder has to get right beyond the numbers. Each test is a failure that other tools have had."""

from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers.models.llama import modeling_llama
from transformers.models.mixtral import modeling_mixtral

from meshtune.components.config.distributed import DistEnvConfig, DistributedConfig
from meshtune.components.parallel import megatron_compat, shards
from meshtune.components.parallel.mesh import build_mesh
from tests import reference
from tests.harness import Job, record
from tests.ranks import run_on_ranks
from tests.sweeps import exhaustive
from tests.tiny_models import random_rows, write_rows

FSDP, DDP, MEGATRON = (f"distributed.strategy={name}" for name in ("fsdp2", "ddp", "megatron_fsdp"))
SHARDERS = [FSDP, DDP, MEGATRON]
TP = "distributed.tp_size=2"
SINGLES = "step_scheduler.local_batch_size=1"


def test_megatron_tp2_with_the_hf_plan_has_no_16000_row_buffer_for_a_32000_row_gradient(tmp_path):
    job = Job.create(tmp_path, vocab_size=32000, rows=random_rows(8), batch_size=4)
    job.check(2, [f"{MEGATRON} {TP} distributed.use_hf_tp_plan=true"])


def test_megatron_tp2_with_the_default_plan_has_valid_chunks_for_row_parallel_weights(job):
    job.check(2, [f"{MEGATRON} {TP}"])


def train_without_fix(job, fix):
    setattr(megatron_compat, fix, lambda original: original)
    return job.trace(f"{MEGATRON} {TP} dist_env.timeout_minutes=0.5")


@pytest.mark.parametrize(
    ("fix", "symptom"),
    [
        ("_with_local_shapes", r"AssertionError: \[Megatron-FSDP\] DTensor chunk metadata is invalid"),
        ("_without_cache", r"RuntimeError: attempting to assign a gradient of size '\[32, 64\]' to .* '\[64, 32\]'"),
    ],
)
def test_each_megatron_fix_is_still_needed(job, fix, symptom):
    # From the start of a line, because the traceback also quotes source code.
    with pytest.raises(AssertionError, match=f"\n\\s*{symptom}"):
        run_on_ranks(2, train_without_fix, job, fix)


@pytest.mark.parametrize(
    ("world_size", "axes"), [(1, ""), (2, ""), *exhaustive((4, TP), (4, "distributed.dp_replicate_size=2"))]
)
def test_megatron_accumulates_micro_batches_at_every_zero_stage(job, world_size, axes):
    stages = (1, 2, 3) if "replicate" in axes else (0, 1, 2, 3)
    job.check(world_size, [f"{MEGATRON} {axes} {SINGLES} distributed.zero_dp_strategy={stage}" for stage in stages])


def first_update(job):
    trainer = job.trainer(f"{MEGATRON} optimizer.eps=1e-12 clip_grad_norm.max_norm=null step_scheduler.max_steps=1")
    return record(trainer), {state["step"].item() for state in trainer.engine.optimizer.state.values()}


def test_megatron_takes_no_hidden_optimizer_step(job):
    trace, counters = run_on_ranks(2, first_update, job)[0]
    assert counters == {1}
    torch.testing.assert_close(trace.initial, dict(reference.load(job.model).named_parameters()), rtol=0, atol=0)
    name = "model.norm.weight"
    expected = trace.initial[name] * (1 - 1e-3 * 0.1) - 1e-3 * trace.gradients[0][name].sign()
    torch.testing.assert_close(trace.final[name], expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("stage", [3, *exhaustive(0, 1)])
def test_megatron_validates_between_steps_and_exports(job, stage):
    path = write_rows(job.folder / "validation.jsonl", random_rows(3, seed=5))
    validation = f"validation_dataset.path={path} step_scheduler.val_every_steps=1"
    run_on_ranks(4, job.run, f"{MEGATRON} {TP} {validation} distributed.zero_dp_strategy={stage}")
    final = reference.load(job.output / "final")
    found = reference.Trace(final=dict(final.named_parameters()))
    assert reference.update_error(found, job.expected()) < reference.UPDATE_TOLERANCE
    expected = reference.mean_loss(final, random_rows(3, seed=5)).item()
    assert job.metrics("val_loss")[-1]["val_loss"] == pytest.approx(expected, rel=1e-5)


def train_with_norms_that_list_their_parameters(job, cases):
    def forward(self, hidden):
        ((name, weight),) = self.named_parameters()
        assert name == "weight" and weight is next(self.parameters())
        return torch.nn.functional.rms_norm(hidden, weight.shape, weight, self.variance_epsilon)

    modeling_llama.LlamaRMSNorm.forward = forward
    return job.traces(cases)


def test_a_module_sees_its_own_parameters_in_forward(job):
    cases = [*SHARDERS, f"{TP} distributed.sequence_parallel=true distributed.activation_checkpointing=true"]
    for found in run_on_ranks(2, train_with_norms_that_list_their_parameters, job, cases)[0]:
        reference.assert_same_training(found, job.expected())


def submodule_states_after_training(job, cases):
    states = []
    for case in cases:
        trainer = job.trainer(f"{case} distributed.activation_checkpointing=true")
        record(trainer)
        state = trainer.engine.model.model.model.layers[1].mlp.state_dict(prefix="model.layers.1.mlp.")
        assert all(isinstance(tensor, DTensor) == (case != DDP) for tensor in state.values())
        states.append(
            {
                name: shards.gather(trainer.engine.sharder.tensors[name], tensor, trainer.mesh)
                for name, tensor in state.items()
            }
        )
    return states


def test_a_submodules_state_dict_is_current_after_a_step(job):
    expected = {name: tensor for name, tensor in job.expected().final.items() if "layers.1.mlp" in name}
    for state in run_on_ranks(2, submodule_states_after_training, job, [*SHARDERS, f"{MEGATRON} {TP}"])[0]:
        torch.testing.assert_close(state, expected, rtol=0, atol=1e-6)


def route_by_first_feature(self, hidden):
    logits = torch.nn.functional.linear(hidden.reshape(-1, self.hidden_dim), self.weight)
    experts = (hidden.reshape(-1, self.hidden_dim)[:, :1] > 0).long()
    return logits, logits.softmax(-1).gather(1, experts), experts


def train_with_fixed_routing(job, cases):
    modeling_mixtral.MixtralTopKRouter.forward = route_by_first_feature
    return job.traces(cases)


def test_collectives_keep_their_order_when_ranks_use_different_experts(tmp_path, monkeypatch):
    rows = [{"input_ids": list(range(first, 17, 2)), "labels": list(range(first, 17, 2))} for first in (5, 6)]
    job = Job.create(tmp_path, "mixtral", rows=rows + rows[::-1], batch_size=2, num_experts_per_tok=1)
    model = reference.load(job.model)
    model.model.embed_tokens.weight.data[:, 0] = (-1) ** torch.arange(127)  # Odd tokens go to one expert.
    model.save_pretrained(job.model)
    monkeypatch.setattr(modeling_mixtral.MixtralTopKRouter, "forward", route_by_first_feature)
    for found in run_on_ranks(2, train_with_fixed_routing, job, SHARDERS)[0]:
        reference.assert_same_training(found, job.expected())


def groups_built(job, overrides):
    def ranks_of_groups():
        return Counter(tuple(dist.get_process_group_ranks(group)) for group in dist.distributed_c10d._world.pg_map)

    before = ranks_of_groups()
    record(job.trainer(overrides))
    return {ranks: count for ranks, count in (ranks_of_groups() - before).items() if len(ranks) > 1}


@pytest.mark.parametrize("sharder", [FSDP, MEGATRON])
def test_each_view_of_the_mesh_is_built_once(job, sharder):
    assert run_on_ranks(4, groups_built, job, f"{sharder} {TP}")[0] == {(0, 1): 1, (0, 2): 1}


def wait_for_an_absent_peer():
    mesh = build_mesh(DistributedConfig(tp_size=2, cp_size=2), DistEnvConfig(timeout_minutes=0.05), torch.device("cpu"))
    groups = [mesh.tp.get_group(), mesh.sharding.get_group(), mesh.cp_group]
    for group in groups if mesh.rank == 0 else ():
        with pytest.raises(RuntimeError, match="Timed out waiting 3000ms"):
            dist.all_reduce(torch.ones(1), group=group)


def test_every_group_has_the_configured_timeout():
    run_on_ranks(4, wait_for_an_absent_peer, timeout=120)


def collectives_used(job, cases):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for case in cases:
            job.trainer(case).compute_gradients(1)
    return {name for event in profile.profiler.kineto_results.events() if "c10d" in (name := event.name())}


def test_no_collective_on_the_cpu_is_coalesced(job):
    """With those, gloo's threads free one string twice, now and then, on a busy machine."""
    (used, _) = run_on_ranks(2, collectives_used, job, [MEGATRON, f"{FSDP} distributed.tp_size=2"])
    assert any("allgather" in name for name in used)
    assert not [name for name in used if "coalesced" in name or "functional" in name]
