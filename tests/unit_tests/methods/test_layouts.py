"""Every method that DPO's own tests leave over, on every layout, in one launch for each number of ranks."""

from functools import partial

import pytest

from tests import reference
from tests.harness import Job
from tests.ranks import run_on_ranks
from tests.sweeps import exhaustive
from tests.tiny_models import random_pairs, save_tiny_model
from tests.unit_tests.methods.helpers import (
    AC,
    CP,
    INTERLEAVED,
    MEGATRON,
    PP,
    SP,
    TP,
    distill_formula,
    distill_job,
    expected_reward_training,
    kto_formula,
    kto_job,
    overrides,
    reward_job,
    with_method,
)

SIZES = ("step_scheduler.local_batch_size=3", "step_scheduler.token_budget=7")
_DISTILL = {"divergence": "jsd", "beta": 0.3, "temperature": 2, "kd_ratio": 0.7}
_KTO = {"beta": 0.05, "desirable_weight": 0.7, "undesirable_weight": 1.3}


def jobs_in(folder):
    """For each method, its job, its keys, and what gives the reference's trace."""
    jobs = {}
    for name in ("simpo", "orpo"):
        job = with_method(Job.create(folder / name, rows=random_pairs(8), batch_size=5), name=name)
        jobs[name] = job, "", job.expected(method=partial(reference.simpo_or_orpo_loss, name=name))
    # A reference that finds everything less likely gives a baseline above zero.
    job, other = kto_job(folder / "kto"), save_tiny_model("llama", folder / "other", initializer_range=0.1)
    jobs["kto"] = job, f"{overrides(_KTO)} method.reference={other}", job.expected(method=kto_formula(other, **_KTO))
    assert [metrics["kl"] > 1 for metrics in jobs["kto"][2].metrics] == [True, True, False]
    job = reward_job(folder / "reward", tie_word_embeddings=False)
    jobs["reward"] = job, "", expected_reward_training(job, job.trace())
    job = distill_job(folder / "distill")
    jobs["distill"] = job, overrides(_DISTILL), job.expected(method=distill_formula(job, **_DISTILL))
    return jobs


def traces(cases):
    return [job.trace(keys) for job, keys in cases]


@pytest.mark.parametrize(
    ("world_size", "layouts", "sizes"),
    [
        (1, [""], SIZES),
        (2, ["", MEGATRON, TP, CP, PP], SIZES[1:]),
        *exhaustive(
            (2, ["", MEGATRON, TP, CP, PP], SIZES[:1]), (4, [f"{CP} {PP} {INTERLEAVED}", f"{TP} {SP} {AC}"], SIZES[1:])
        ),
    ],
    ids=["one", "two", "two by samples", "four"],
)
def test_no_layout_and_no_micro_batch_matters(tmp_path, world_size, layouts, sizes):
    """With uneven lengths and a short last batch, as where others have failed (verl#7200, OpenRLHF#1168)."""
    cases = [
        (job, f"{keys} {layout} {size}", expected)
        for name, (job, keys, expected) in jobs_in(tmp_path).items()
        for layout in layouts
        for size in sizes
        if world_size < 4 or name not in ("simpo", "orpo")  # To the engine, these are DPO.
    ]
    runs = [case[:2] for case in cases]
    found = traces(runs) if world_size == 1 else run_on_ranks(world_size, traces, runs, timeout=600)[0]
    for (job, keys, expected), trace in zip(cases, found, strict=True):
        reference.assert_same_training(trace, expected, f"{job.folder.name} {keys}")
