import json
import os
import pickle
import shutil
import signal

import pytest
import torch

from meshtune import FinetuneRecipe, UserError, load_config
from meshtune.components.checkpoint import manifest
from meshtune.components.checkpoint.storage import Pieces, Reader
from meshtune.components.errors import Stopped
from meshtune.recipes.trainer import Trainer
from tests import reference
from tests.harness import Job, results
from tests.ranks import run_on_ranks
from tests.sweeps import exhaustive
from tests.tiny_models import random_rows, write_rows

TP, CP, MEGATRON = "distributed.tp_size=2", "distributed.cp_size=2", "distributed.strategy=megatron_fsdp"
# Three steps an epoch, in a new order each time, at a rate that changes with every step.
LONG = "dataset.shuffle=true step_scheduler.max_steps=10 lr_scheduler.lr_decay_style=cosine"
EVERY_STEP = "step_scheduler.ckpt_every_steps=1"


def run_until(job, overrides, last_step, number=signal.SIGTERM):
    """The last rank alone gets a signal during `last_step`."""
    compute = Trainer.compute_gradients

    def signalled(trainer, step):
        if step == last_step and trainer.mesh.rank == trainer.mesh.world_size - 1:
            os.kill(os.getpid(), number)
        return compute(trainer, step)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Stopped) as stop:
        patch.setattr(Trainer, "compute_gradients", signalled)
        job.run(overrides)
    assert stop.value.exit_code == 128 + number


def stored(folder):
    reader = Reader(folder)
    tensors = {key: torch.empty_like(tensor, device="cpu") for key, tensor in reader.described().items()}
    reader.load({key: Pieces.whole(tensor) for key, tensor in tensors.items()})
    return tensors


def decaying_only_matrices(params, lr):
    groups = [{"params": [w for w in params if w.ndim == ndim], "weight_decay": ndim - 1} for ndim in (1, 2)]
    return torch.optim.AdamW(groups, lr)


def unbroken_and_interrupted(job, overrides):
    job.run(f"{overrides} output_dir={job.folder}/unbroken")
    # In mid-epoch, at an epoch's end, and in a later epoch.
    for step, number in ((2, signal.SIGTERM), (3, signal.SIGUSR1), (7, signal.SIGINT)):
        run_until(job, overrides, step, number)
        torch.distributed.barrier()
    job.run(overrides)


@pytest.mark.parametrize(
    ("world_size", "overrides"),
    [
        (1, "model.overrides.attention_dropout=0.2"),
        (1, "peft.dropout=0.1 precision=bf16"),
        (2, "dataset.validation_share=0.1 step_scheduler.val_every_steps=2"),
        (2, f"{MEGATRON} precision=bf16"),
    ],
)
def test_resuming_on_the_same_layout_is_bitwise_equal(job, world_size, overrides):
    run_on_ranks(world_size, unbroken_and_interrupted, job, f"{LONG} {overrides}")
    assert results(job) == results(job, job.folder / "unbroken")
    assert [line["step"] for line in job.metrics()] == list(range(1, 11))


@pytest.mark.parametrize(
    "optimizer",
    [
        "{_target_:torch.optim.SGD,lr:0.1,momentum:0.9}",
        "{_target_:torch.optim.Adafactor}",
        "{_target_:torch.optim.NAdam}",
        "{_target_:tests.unit_tests.checkpoint.test_resume.decaying_only_matrices}",
    ],
)
def test_other_optimizers_resume_bitwise(job, optimizer):
    job.yaml.write_text(job.yaml.read_text().split("optimizer:")[0] + f"optimizer: {optimizer.replace(':', ': ')}\n")
    common = f"step_scheduler.global_batch_size=8 {LONG}"
    job.run(f"{common} output_dir={job.folder}/unbroken")
    run_until(job, f"{common} output_dir={job.output}", 4)
    job.run(f"{common} output_dir={job.output}")
    assert results(job) == results(job, job.folder / "unbroken")


@pytest.mark.parametrize("model", ["llama", *exhaustive("mixtral", "gpt2")])
def test_a_chain_of_layouts_ends_as_the_unbroken_run_does(tmp_path, model):
    job = Job.create(tmp_path, model)
    job.run(f"{LONG} output_dir={tmp_path}/unbroken")
    chain = [(2, ""), (2, TP), (2, f"{MEGATRON} {TP}"), (2, CP), (4, f"{MEGATRON} {TP}"), (4, "")]
    for step, (world_size, layout) in enumerate(chain, start=2):
        run_on_ranks(world_size, run_until, job, f"{LONG} {layout}", step)
    job.run(LONG)

    for key in ("loss", "grad_norm", "lr", "num_tokens"):
        expected = [line[key] for line in job.metrics(output=tmp_path / "unbroken")]
        assert [line[key] for line in job.metrics()] == pytest.approx(expected, rel=1e-5)
    found, expected = (stored(folder / "checkpoints/step_10") for folder in (job.output, tmp_path / "unbroken"))
    initial = {f"model/{name}": weight for name, weight in reference.load(job.model).named_parameters()}
    traces = [
        reference.Trace(initial=initial, final={key: state[key] for key in initial}) for state in (found, expected)
    ]
    assert reference.update_error(*traces) < reference.UPDATE_TOLERANCE
    for slot in ("exp_avg", "exp_avg_sq", "step"):
        moments = [{key: value for key, value in state.items() if key.endswith(slot)} for state in (found, expected)]
        assert len(moments[0]) == len(initial)
        assert max(reference.gradient_errors(*moments).values()) < 1e-5


def resave(job, layout, source, target):
    """Loads a checkpoint and saves it again, with a step in between that changes nothing."""
    Trainer.apply_gradients = lambda *_: None
    job.run(
        f"{layout} checkpoint.restore_from={source} output_dir={target} step_scheduler.max_steps={int(target.name)}"
    )


@pytest.mark.parametrize("model", ["mixtral", *exhaustive("gpt2")])
def test_every_weight_and_moment_passes_through_any_layout_bit_for_bit(tmp_path, model):
    job = Job.create(tmp_path, model, rows=random_rows(40))
    job.run("step_scheduler.max_steps=1")
    source, expected = job.output, stored(job.output / "checkpoints/step_1")
    for step, layout in enumerate([TP, f"{MEGATRON} {TP}", "distributed.strategy=ddp"], start=2):
        run_on_ranks(4, resave, job, layout, source, source := tmp_path / str(step))
        torch.testing.assert_close(stored(source / f"checkpoints/step_{step}"), expected, rtol=0, atol=0)


def test_a_finished_run_says_so_and_goes_on_when_asked(job, caplog):
    job.run("lr_scheduler.lr_decay_style=linear step_scheduler.max_steps=2")
    before = (job.output / "final/model.safetensors").stat().st_mtime_ns
    job.run("lr_scheduler.lr_decay_style=linear step_scheduler.max_steps=2")
    assert "finished at step 2" in caplog.text
    assert (job.output / "final/model.safetensors").stat().st_mtime_ns == before

    job.run("lr_scheduler.lr_decay_style=linear step_scheduler.num_epochs=2")
    assert "6 steps instead of 2, which changes the learning-rate schedule" in caplog.text
    assert [line["step"] for line in job.metrics()] == [1, 2, 3, 4, 5, 6]
    assert json.loads((job.output / "final/training.json").read_text())["step"] == 6


def test_max_time_saves_and_says_how_to_go_on(job, caplog):
    job.run("step_scheduler.max_time=1e-3")
    assert job.checkpoint_names() == ["step_1"]
    assert "max_time is up after step 1 of 3. Run the same command to go on." in caplog.text


def test_a_run_killed_during_export_only_exports(job):
    job.run()
    expected = results(job)
    shutil.rmtree(job.output / "final")
    job.run()
    assert results(job) == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=1", "seed was 42 and is now 1"),
        ("step_scheduler.global_batch_size=4", "global_batch_size was 8"),
        ("dataset.limit=9", "dataset.limit was None"),
        ("model.overrides.rms_norm_eps=0.1", "model.overrides.rms_norm_eps"),
        ("peft.dim=4", "peft.dim"),
        ("optimizer._target_=torch.optim.Adam", "optimizer._target_"),
        ("step_scheduler.max_steps=1 optimizer.lr=0.5", "is finished, but optimizer.lr"),
    ],
)
def test_a_change_that_makes_it_another_run_is_refused(job, override, message):
    job.run("step_scheduler.max_steps=1")
    before = results(job)
    with pytest.raises(UserError, match=f"{message}.*--overwrite"):
        job.run(override)
    assert results(job) == before


def test_files_may_move_but_not_change(job):
    job.run("step_scheduler.max_steps=1")
    model = shutil.copytree(job.model, job.folder / "moved")
    data = shutil.copy(job.folder / "rows.jsonl", job.folder / "moved.jsonl")
    job.run(f"step_scheduler.max_steps=2 model.pretrained_model_name_or_path={model} dataset.path={data}")
    write_rows(job.folder / "rows.jsonl", random_rows(17, seed=1))
    with pytest.raises(UserError, match="dataset"):
        job.run()
    retrained = reference.load(job.model)
    retrained.model.layers[1].mlp.up_proj.weight.data += 1
    retrained.save_pretrained(model)
    with pytest.raises(UserError, match="model: its files have changed"):
        job.run(f"model.pretrained_model_name_or_path={model} dataset.path={data}")


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "manifest.json", "metrics.jsonl"])
@pytest.mark.parametrize(
    "damage", [flip_a_byte, lambda path: os.truncate(path, 10), os.remove], ids=["flip", "cut", "lose"]
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(job, caplog, name, damage):
    job.run(EVERY_STEP)
    expected = results(job)
    shutil.rmtree(job.output / "final")
    damage(job.output / "checkpoints/step_3" / name)
    job.run(EVERY_STEP)
    assert f"step_3/{name}" in caplog.text
    assert results(job) == expected
    assert job.checkpoint_names() == ["step_2", "step_3", "step_3.unused"]


def test_a_run_with_only_damaged_checkpoints_does_not_start_over_unasked(job):
    job.run()
    flip_a_byte(job.output / "checkpoints/step_3/__0_0.distcp")
    with pytest.raises(UserError, match="is whole"):
        job.run()


def test_a_newer_format_is_refused_not_skipped(job, monkeypatch):
    job.run("step_scheduler.max_steps=1")
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "FORMAT_VERSION", manifest.FORMAT_VERSION + 1)
        job.run("step_scheduler.max_steps=2")
    with pytest.raises(UserError, match="Upgrade meshtune"):
        job.run()


def test_loading_runs_no_code_from_the_checkpoint(job):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(job.folder / "ran"),)

    job.run("step_scheduler.max_steps=1")
    folder = job.output / "checkpoints/step_1"
    (folder / ".metadata").write_bytes(pickle.dumps(MakesAFolder()))
    contents = manifest.Manifest.read(folder)
    contents.files[".metadata"] = manifest.size_and_checksum(folder / ".metadata")
    contents.write(folder)
    with pytest.raises(UserError, match="mkdir"):
        job.run()
    assert not (job.folder / "ran").exists()


def test_restore_from_branches_into_another_folder_or_rewinds_its_own(job):
    job.run(f"{EVERY_STEP} checkpoint.keep_last=null")
    expected, restore = results(job), f"checkpoint.restore_from={job.output}/checkpoints/step_1"
    job.run(f"{restore} output_dir={job.folder}/branch")
    assert results(job, job.folder / "branch") == expected
    with pytest.raises(UserError, match="holds another run"):
        job.run(f"checkpoint.restore_from={job.folder}/branch")
    with pytest.raises(UserError, match="is no checkpoint"):
        job.run(f"checkpoint.restore_from={job.model}")

    run_until(job, restore, 2)
    assert job.checkpoint_names() == ["step_1", "step_2", "step_2.unused", "step_3.unused"]
    job.run(restore)  # As a requeued job would. It keeps step 2.
    assert "step_2.unused2" not in job.checkpoint_names()
    assert results(job) == expected


def test_the_last_checkpoints_and_the_best_are_kept(job):
    path = write_rows(job.folder / "validation.jsonl", random_rows(4, seed=9))
    options = "checkpoint.keep_best=true step_scheduler.val_every_steps=1 optimizer.lr=0.02 step_scheduler.max_steps=12"
    job.run(f"{options} step_scheduler.ckpt_every_steps=5 validation_dataset.path={path}")
    best = min(job.metrics("val_loss"), key=lambda line: line["val_loss"])["step"]
    assert best < 10, "the model should overfit"
    assert job.checkpoint_names() == sorted(["step_10", "step_12", f"step_{best}"])


def test_a_diverging_run_keeps_its_best_and_other_validation_data_is_refused(job, monkeypatch):
    losses = iter([1.0, 2.0, 3.0, float("nan")])
    monkeypatch.setattr(Trainer, "validate", lambda *_: {"loss": next(losses)})
    options = (
        f"checkpoint.keep_best=true step_scheduler.val_every_steps=1 validation_dataset.path={job.folder}/rows.jsonl"
    )
    job.run(f"{options} {EVERY_STEP} step_scheduler.max_steps=4")
    assert job.checkpoint_names() == ["step_1", "step_3", "step_4"]
    with pytest.raises(UserError, match="validation_dataset has changed"):
        job.run(f"{options} step_scheduler.max_steps=5 validation_dataset.limit=3")


def test_a_rewound_run_keeps_the_old_model_and_never_takes_it_for_its_own(job):
    job.run(EVERY_STEP)
    _, old = results(job)
    rewind = f"checkpoint.restore_from={job.output}/checkpoints/step_2 optimizer.lr=0.05"
    job.run(rewind)
    _, new = results(job)
    assert new != old
    # As if it had been killed before its export, with the old model still in place.
    shutil.rmtree(job.output / "final")
    (job.output / "final.unused").rename(job.output / "final")
    assert results(job)[1] == old
    job.run(rewind)
    assert results(job)[1] == new


def start_with_a_read_error_on_rank_1(job):
    read = manifest.Manifest.read

    def flaky(folder):
        if folder.name == "step_2" and os.environ["RANK"] == "1":
            raise manifest.DamagedCheckpointError("stale file handle")
        return read(folder)

    manifest.Manifest.read = flaky
    recipe = FinetuneRecipe(load_config(job.yaml))
    recipe.setup()
    return recipe._record.step


def test_ranks_agree_on_the_checkpoint_when_only_one_cannot_read_it(job):
    job.run(f"{EVERY_STEP} step_scheduler.max_steps=2")
    assert run_on_ranks(2, start_with_a_read_error_on_rank_1, job) == [1, 1]
