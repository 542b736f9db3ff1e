"""Sharder x plan x sequence parallelism x context parallelism x activation checkpointing."""

from itertools import product

import pytest

from tests import reference
from tests.harness import Job, held_share
from tests.ranks import run_on_ranks
from tests.sweeps import exhaustive
from tests.tiny_models import random_rows

FSDP, DDP, MEGATRON = (f"distributed.strategy={name}" for name in ("fsdp2", "ddp", "megatron_fsdp"))
TP, CP = "distributed.tp_size=2", "distributed.cp_size=2"
HF_PLAN, SP = "distributed.use_hf_tp_plan=true", "distributed.sequence_parallel=true"
AC = "distributed.activation_checkpointing=true"
PAIRS = "step_scheduler.local_batch_size=2"


def cases(*axes):
    return [" ".join(filter(None, choice)) for choice in product(*axes)]


def two_steps(folder, model):
    """The second step has one row, so that some ranks idle."""
    return Job.create(folder, model, rows=random_rows(7), batch_size=6)


@pytest.mark.parametrize(
    ("model", "world_size"),
    [("mixtral", 2), ("llama", 4), *exhaustive(("llama", 2), ("qwen3", 2), ("qwen3", 4), ("mixtral", 4))],
)
def test_tensor_parallel(tmp_path, model, world_size):
    axes = TP if world_size == 2 else f"{TP} {CP}"
    matrix = cases([f"{axes} {PAIRS}"], [FSDP, MEGATRON], ["", HF_PLAN], ["", SP], ["", AC])
    if model != "qwen3":
        # The other two models share the cases. Either half still has every combination of any three switches.
        matrix = [case for index, case in enumerate(matrix) if index.bit_count() % 2 == (model == "llama")]
    by_rank = two_steps(tmp_path, model).check(world_size, matrix)
    for case, traces in zip(matrix, zip(*by_rank, strict=True), strict=True):
        # Mixtral's own plan leaves the experts whole, and a model's own plan need not cover the embedding.
        for part in ["_proj.weight"] if HF_PLAN in case else ["_proj", "embed_tokens"]:
            assert sum(held_share(trace, part) for trace in traces) == pytest.approx(1), f"{case}: {part} has replicas"


@pytest.mark.parametrize("model", ["mixtral", *exhaustive("llama", "qwen3")])
def test_context_parallel(tmp_path, model):
    matrix = cases([f"{CP} {PAIRS}"], [FSDP, DDP, MEGATRON], ["", AC])
    by_rank = two_steps(tmp_path, model).check(2, matrix)
    for case, traces in zip(matrix, zip(*by_rank, strict=True), strict=True):
        assert sum(map(held_share, traces)) == pytest.approx(2 if DDP in case else 1), case


@pytest.mark.parametrize("model", ["qwen3", *exhaustive("llama", "mixtral")])
def test_with_data_parallel(tmp_path, model):
    Job.create(tmp_path, model).check(4, cases([PAIRS], [FSDP, DDP, MEGATRON], [TP, f"{TP} {SP} {HF_PLAN} {AC}", CP]))


@pytest.mark.exhaustive
def test_all_three_axes_on_eight_ranks(tmp_path):
    job = Job.create(tmp_path, "qwen3", rows=random_rows(7), batch_size=6, tie_word_embeddings=True)
    job.check(8, cases([f"{TP} {CP} {SP} {PAIRS}"], [FSDP, MEGATRON]))


def test_replicas_with_the_other_axes(job):
    job.check(4, cases([f"distributed.dp_replicate_size=2 {PAIRS}"], [FSDP, MEGATRON], [TP, CP]))


@pytest.mark.parametrize("model", ["llama", *exhaustive("qwen3")])
def test_bf16_on_any_layout_is_as_close_as_bf16_in_one_process(tmp_path, model):
    job = Job.create(tmp_path, model, rows=random_rows(8))
    expected = job.expected()

    def errors(world_size, layouts):
        traces = run_on_ranks(world_size, job.traces, cases(["precision=bf16"], layouts))[0]
        return [max(reference.gradient_errors(trace.gradients[0], expected.gradients[0]).values()) for trace in traces]

    (alone,) = errors(1, [""])
    layouts = [
        *cases([CP], [f"step_scheduler.local_batch_size={size}" for size in (1, 2, 4)]),
        f"{MEGATRON} {TP} {PAIRS}",
    ]
    found = dict(zip(layouts, errors(2, layouts), strict=True))
    assert all(1e-4 < error <= 2 * alone for error in found.values()), (alone, found)
