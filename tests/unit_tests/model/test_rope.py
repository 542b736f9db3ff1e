"""Rotary frequencies that depend on a sample's length: each sample gets those that it would get alone."""

import numpy as np
import pytest
import torch

from meshtune import UserError
from tests import reference
from tests.harness import Job
from tests.tiny_models import VOCAB_SIZE, write_rows

LIMIT = 21  # Odd, so that padding for two ranks would carry a sample across it.
_SWITCH = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": LIMIT}
_FACTORS = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
LONGROPE = {"rope_parameters": {"rope_type": "longrope", **_SWITCH, **_FACTORS}, "max_position_embeddings": 4 * LIMIT}
PHI3 = {**LONGROPE, "original_max_position_embeddings": LIMIT}
DYNAMIC = {
    "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0},
    "max_position_embeddings": LIMIT,
}
SP = "distributed.tp_size=2 distributed.sequence_parallel=true"


def rows_of(*lengths):
    """Their last tokens have no labels, so the fast path would trim them to below the limit."""
    tokens = [np.random.default_rng(length).integers(0, VOCAB_SIZE, length).tolist() for length in lengths]
    return [{"input_ids": ids, "labels": [*ids[:-3], -100, -100, -100]} for ids in tokens]


def test_longrope_on_both_sides_of_the_limit_also_with_padding(tmp_path):
    job = Job.create(tmp_path, "phi3", rows_of(LIMIT + 1, LIMIT, 7), **PHI3)
    job.check(2, ["", SP])


@pytest.mark.parametrize("changes", [LONGROPE, DYNAMIC])
def test_samples_up_to_the_limit_keep_the_fast_path(tmp_path, changes):
    job = Job.create(tmp_path, "llama", rows_of(LIMIT, LIMIT - 1, 7), **changes)
    assert job.trainer().engine.splitter.flat
    reference.assert_same_training(job.trace(), job.expected())


def test_a_long_sample_in_validation_alone_counts_and_leaves_no_trace(tmp_path):
    job, held_out = Job.create(tmp_path, "phi3", rows_of(9, 7), **PHI3), rows_of(LIMIT, LIMIT + 1, 8)
    trainer = job.trainer(f"validation_dataset.path={write_rows(tmp_path / 'held_out.jsonl', held_out)}")
    with torch.no_grad():
        expected = reference.mean_loss(reference.load(job.model).eval(), held_out).item()
    assert trainer.validate()["loss"] == pytest.approx(expected, rel=1e-5)
    assert trainer.compute_gradients(1).loss == pytest.approx(job.expected().losses[0], rel=1e-5)


def test_a_scale_that_switches_with_the_length_under_another_rope_type(tmp_path):
    rope = {"rope_type": "yarn", **_SWITCH, "short_mscale": 1.0, "long_mscale": 2.0}
    job = Job.create(tmp_path, "phimoe", rows_of(LIMIT + 8, 7), rope_parameters=rope, max_position_embeddings=4 * LIMIT)
    reference.assert_same_training(job.trace(), job.expected())


def test_dynamic_rope_is_refused_for_a_validation_sample_too(tmp_path):
    job = Job.create(tmp_path, "llama", rows_of(9, 7), **DYNAMIC)
    with pytest.raises(UserError, match=f"max_length={LIMIT}"):
        job.trainer(f"validation_dataset.path={write_rows(tmp_path / 'held_out.jsonl', rows_of(LIMIT + 1))}")
