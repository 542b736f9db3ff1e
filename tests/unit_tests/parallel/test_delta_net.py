"""Gated DeltaNet layers, whose convolution and input projection hold several tensors in one weight."""

from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from meshtune.cli import main
from meshtune.components.parallel import shards
from meshtune.recipes.trainer import Trainer
from tests import reference
from tests.harness import Job, held_share
from tests.ranks import run_on_ranks
from tests.tiny_models import random_rows
from tests.unit_tests.checkpoint.test_resume import run_until
from tests.unit_tests.model.test_lora import check as check_lora

TP = "distributed.tp_size=2"
SP = "distributed.sequence_parallel=true"
MEGATRON = "distributed.strategy=megatron_fsdp"
DDP = "distributed.strategy=ddp"
BY_HEAD = ("in_proj", "conv1d", "A_log", "dt_bias", "out_proj")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def short_job(folder, model, **changes):
    return Job.create(folder, model, rows=random_rows(4), batch_size=3, **changes)


def held_shares(trace):
    return {held_share(trace, f"linear_attn.{part}") for part in BY_HEAD}


@pytest.mark.parametrize(
    ("model", "cases"),
    [
        ("qwen3_next", [f"{TP} {SP}"]),
        ("qwen3_5", [f"{TP} {DDP} distributed.activation_checkpointing=true", f"{TP} {SP} {MEGATRON}"]),
        ("qwen3_5_moe", [TP]),
    ],
)
def test_each_rank_holds_half_of_every_tensor_that_goes_by_head(tmp_path, model, cases):
    for traces in short_job(tmp_path, model).check(2, cases):
        assert [held_shares(trace) for trace in traces] == [{0.5}] * len(cases)


def test_three_ranks_and_values_three_times_as_wide_as_keys(tmp_path):
    sizes = {"linear_num_key_heads": 3, "linear_num_value_heads": 9, "linear_key_head_dim": 8}
    for (trace,) in short_job(tmp_path, "qwen3_5", **sizes).check(3, ["distributed.tp_size=3"]):
        assert {round(3 * share, 6) for share in held_shares(trace)} == {1}


def test_under_data_parallel_sharding(tmp_path):
    for traces in short_job(tmp_path, "qwen3_5").check(4, [TP, f"{TP} {MEGATRON}"]):
        assert max(share for trace in traces for share in held_shares(trace)) <= 0.5


def test_heads_that_do_not_divide_get_gathered_projections(tmp_path):
    for (trace,) in short_job(tmp_path, "qwen3_5", linear_num_key_heads=1).check(2, [TP]):
        assert (held_share(trace, "in_proj_qkv"), held_share(trace, "conv1d")) == (0.5, 1)


def test_lora(tmp_path):
    for (trace,) in check_lora(short_job(tmp_path, "qwen3_5"), 2, [f"{TP} {SP}"]):
        assert trace.held["model.layers.0.linear_attn.conv1d.weight"] == 0.5
        assert held_share(trace, "in_proj_qkv.lora_B") == 0.5


def first_step_and_own_shards(job, overrides):
    """What this rank holds when the run has saved its first step, and where it says that lies."""
    with mock.patch.object(Trainer, "apply_gradients", autospec=True, side_effect=Trainer.apply_gradients) as update:
        run_until(job, overrides, 1)
    trainer = update.call_args.args[0]
    tensors = {name: tensor for name, tensor in trainer.engine.sharder.tensors.items() if "linear_attn" in name}
    return {name: (shards.box(tensor), shards.local(tensor).clone()) for name, tensor in tensors.items()}


@pytest.mark.parametrize("sharder", ["", DDP, MEGATRON])
def test_saved_at_tp2_it_exports_bit_for_bit_and_resumes_at_tp1(tmp_path, sharder):
    job = short_job(tmp_path, "qwen3_next")
    first, second = run_on_ranks(2, first_step_and_own_shards, job, f"{TP} {sharder}")

    main(["export", str(job.output / "checkpoints/step_1"), "--output", str(tmp_path / "exported")])
    exported, initial = (load_file(folder / "model.safetensors") for folder in (tmp_path / "exported", job.model))
    for name in first:
        assert not torch.equal(exported[name], initial[name])
        for box, shard in (first[name], second[name]):
            assert torch.equal(exported[name][box], shard)
            assert shard.numel() == exported[name].numel() // (1 if ".norm." in name else 2)
        assert ".norm." in name or first[name][0] != second[name][0]

    job.run()
    expected = job.expected()
    assert [line["loss"] for line in job.metrics()] == pytest.approx(expected.losses, rel=1e-5)
    resumed = reference.Trace(final=dict(reference.load(job.output / "final").named_parameters()))
    assert reference.update_error(resumed, expected) < reference.UPDATE_TOLERANCE
