import pytest

from tests import reference
from tests.harness import Job, held_share
from tests.ranks import run_on_ranks
from tests.sweeps import exhaustive
from tests.tiny_models import random_rows, write_rows

MICRO_BATCHES = [
    "step_scheduler.local_batch_size=1",
    "step_scheduler.local_batch_size=2",
    "step_scheduler.local_batch_size=auto",
    "step_scheduler.token_budget=20 distributed.activation_checkpointing=true",
]
FSDP, DDP, HSDP = "distributed.strategy=fsdp2", "distributed.strategy=ddp", "distributed.dp_replicate_size=2"
CORE_MODELS = ["llama", "qwen3", "mixtral", "gpt2"]


@pytest.mark.parametrize("model", [*CORE_MODELS, "granite", "cohere", "gemma2", "mistral", "qwen3_next"])
def test_one_process_equals_the_reference(tmp_path, model):
    job = Job.create(tmp_path, model)
    expected = job.expected()
    for case in MICRO_BATCHES:
        reference.assert_same_training(job.trace(case), expected, case)


@pytest.mark.parametrize("model", [CORE_MODELS[0], *exhaustive(*CORE_MODELS[1:])])
@pytest.mark.parametrize(("world_size", "layouts"), [(2, [FSDP, DDP]), (4, [HSDP])], ids=["fsdp-ddp", "hsdp"])
def test_sharders_equal_the_reference(tmp_path, model, world_size, layouts):
    sizes = MICRO_BATCHES if model == "llama" else MICRO_BATCHES[::3]
    Job.create(tmp_path, model).check(world_size, [f"{layout} {size}" for layout in layouts for size in sizes])


def test_plain_path_is_exact_when_sharded(tmp_path):
    Job.create(tmp_path, "qwen3_next").check(2, [FSDP])


def test_each_strategy_has_the_same_gradient_scale_and_holds_its_share_of_the_weights(job):
    for traces in job.check(4, [FSDP, HSDP, DDP]):
        assert [held_share(trace) for trace in traces] == pytest.approx([1 / 4, 1 / 2, 1], abs=0.01)


def test_loss_is_a_mean_over_tokens_not_over_micro_batches(tmp_path):
    rows = [{"input_ids": ids, "labels": ids} for ids in (list(range(11)), list(range(120, 19, -1)))]
    job = Job.create(tmp_path, rows=rows * 2, batch_size=2)
    model = reference.load(job.model)
    mean_of_means = sum(reference.mean_loss(model, [row]).item() for row in rows) / 2
    assert job.expected().losses[0] != pytest.approx(mean_of_means, rel=1e-3)
    job.check(1, MICRO_BATCHES[:2])
    job.check(2, [FSDP])


@pytest.mark.parametrize("count", [1, 13, *exhaustive(10)])
def test_a_short_last_batch_is_trained_exactly_even_with_idle_ranks(tmp_path, count):
    Job.create(tmp_path, rows=random_rows(count)).check(4, MICRO_BATCHES[:1])


def test_a_rank_without_labels_takes_part(tmp_path):
    rows = random_rows(2)
    rows[0]["labels"] = [-100] * len(rows[0]["labels"])
    Job.create(tmp_path, rows=rows + rows[::-1], batch_size=2).check(2, [FSDP, DDP])


@pytest.mark.parametrize(("world_size", "count"), [(1, 7), (2, 7), (4, 1), *exhaustive((4, 7))])
def test_validation_counts_each_row_once_and_leaves_training_alone(job, world_size, count):
    rows = random_rows(count, seed=5)
    path = write_rows(job.folder / "validation.jsonl", rows)
    run_on_ranks(world_size, job.run, f"validation_dataset.path={path} step_scheduler.val_every_steps=2")
    validations = job.metrics("val_loss")
    assert [line["step"] for line in validations] == [2, 3]
    expected = reference.mean_loss(reference.load(job.output / "final"), rows).item()
    assert validations[-1]["val_loss"] == pytest.approx(expected, rel=1e-5)
    assert [line["loss"] for line in job.metrics()] == pytest.approx(job.expected().losses, rel=1e-5)


def tie_after_training(job):
    trainer = job.trainer()
    for step in (1, 2, 3):
        trainer.apply_gradients(step, trainer.compute_gradients(step))
    model = trainer.engine.model.model
    return model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_tied_head_stays_tied(job, world_size):
    assert all(run_on_ranks(world_size, tie_after_training, job))


@pytest.mark.parametrize("world_size", [1, 2])
def test_bf16_keeps_updates_that_bf16_cannot_hold(job, world_size):
    (found,) = run_on_ranks(world_size, job.traces, ["precision=bf16 optimizer.lr=1e-5 optimizer.eps=1e-8"])[0]
    errors = reference.gradient_errors(found.gradients[0], job.expected().gradients[0])
    assert 1e-4 < max(errors.values()) < 0.1, "the compute should be in bf16, and right"
    # These weights are near 1, where neighbouring bf16 numbers are 4e-3 apart.
    moved = (found.final["model.norm.weight"] - found.initial["model.norm.weight"]).abs()
    assert 1e-5 < moved.median() < 4e-5
