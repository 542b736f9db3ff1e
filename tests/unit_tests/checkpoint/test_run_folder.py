"""What becomes of a run whose folder, files or weights go wrong."""

import os
import shutil
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch

from meshtune import UserError
from meshtune.components.checkpoint import state
from meshtune.components.errors import RunError
from meshtune.components.run import atomic
from meshtune.recipes.export import Options, export_model
from meshtune.recipes.trainer import Trainer
from tests.harness import Job, results
from tests.ranks import run_on_ranks
from tests.tiny_models import save_tiny_model

NOBODY = 65534


def export(run, output, dtype=None):
    export_model(Path(run), Path(output), Options(dtype=dtype))


def after_step(patch, last_step, action):
    apply = Trainer.apply_gradients

    def then(trainer, step, result):
        apply(trainer, step, result)
        if step == last_step:
            action(trainer)

    patch.setattr(Trainer, "apply_gradients", then)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("moment", ["step", "step_3", "final"])
def test_a_run_whose_folder_is_replaced_stops_and_leaves_the_other_alone(job, monkeypatch, moment):
    job.run(f"optimizer.lr=0.01 output_dir={job.folder}/other")
    theirs, publish = {}, atomic.publish

    def replace_folder(*_):
        job.output.rename(job.folder / "old")
        theirs.update(contents((job.folder / "other").rename(job.output)))

    def late(path, *arguments):
        if path.name == moment:
            replace_folder()
        publish(path, *arguments)

    monkeypatch.setattr(atomic, "publish", late)
    after_step(monkeypatch, 2 if moment == "step" else 0, replace_folder)
    with pytest.raises(RunError, match="deleted, moved or replaced"):
        job.run()
    assert contents(job.output) == theirs


def run_and_delete_the_folder(job):
    after_step(pytest.MonkeyPatch(), 1, lambda trainer: trainer.mesh.rank or shutil.rmtree(job.output))
    with pytest.raises(RunError, match="deleted, moved or replaced"):
        job.run("step_scheduler.ckpt_every_steps=1")


def test_all_ranks_stop_when_the_folder_is_deleted(job):
    run_on_ranks(2, run_and_delete_the_folder, job, timeout=60)
    assert not job.output.exists()


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("notes\n")], ids=["lose", "replace"])
def test_metrics_that_are_deleted_during_the_run_come_back_whole(job, monkeypatch, caplog, damage):
    after_step(monkeypatch, 2, lambda _: damage(job.output / "metrics.jsonl"))
    job.run()
    for folder in (job.output, job.output / "checkpoints/step_3"):
        assert [line["step"] for line in job.metrics(output=folder)] == [1, 2, 3]
    assert caplog.text.count("is written again") == 1


def test_a_checkpoint_past_the_last_step_is_refused(job):
    job.run("step_scheduler.ckpt_every_steps=1")
    before = results(job)
    for overrides in ("", f"checkpoint.restore_from={job.output} output_dir={job.folder}/branch"):
        with pytest.raises(UserError, match="step_3 is past this run's last step, 2"):
            job.run(f"step_scheduler.max_steps=2 {overrides}")
    assert results(job) == before
    job.run(f"step_scheduler.max_steps=2 checkpoint.restore_from={job.output}/checkpoints/step_2")
    assert [line["step"] for line in job.metrics()] == [1, 2]


@pytest.mark.parametrize(
    ("target", "argument", "goes_on"),
    [("AdamW", "amsgrad=true", False), ("RMSprop", "centered=true", False), ("SGD", "momentum=0.9", True)],
)
def test_an_argument_that_needs_other_optimizer_state_is_refused(job, target, argument, goes_on):
    job.yaml.write_text(job.yaml.read_text().replace("  eps:", "  #"))
    job.run(f"optimizer._target_=torch.optim.{target} step_scheduler.max_steps=1")
    changed = f"optimizer._target_=torch.optim.{target} optimizer.{argument}"
    if goes_on:
        job.run(changed)
    else:
        with pytest.raises(UserError, match=f"does not fit its arguments: optimizer.{argument.partition('=')[0]}"):
            job.run(changed)
    assert len(job.metrics()) == (3 if goes_on else 1)


def set_a_weight(value):
    def action(trainer):
        if trainer.mesh.rank == trainer.mesh.world_size - 1:
            trainer.engine.sharder.trainable["model.layers.1.mlp.up_proj.weight"].data[0, 0] = value

    return action


def run_into(job, value, overrides, message):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RunError, match=message):
        after_step(patch, 2, set_a_weight(value))
        job.run(f"step_scheduler.max_steps=2 step_scheduler.ckpt_every_steps=1 {overrides}")
    assert not list(job.output.glob("*final*"))


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_weights_that_are_not_finite_are_neither_saved_nor_exported(job, monkeypatch, value):
    run_into(job, value, "checkpoint.enabled=false", "not finite after step 2")
    run_into(job, value, "", "not finite after step 2")
    assert job.checkpoint_names() == ["step_1"]
    monkeypatch.setattr(state, "has_finite_weights", lambda _: True)  # The first release saved them.
    run_into(job, value, "", "has diverged")
    with pytest.raises(UserError, match=r"up_proj\.weight .* has diverged"):
        export(job.output, job.folder / "out")
    assert not list(job.folder.glob("*out*"))


def test_a_huge_rate_ends_with_an_error(job):
    with pytest.raises(RunError, match="not finite after step 1"):
        job.run("optimizer.lr=1e39 step_scheduler.max_steps=1")


def test_weights_that_overflow_the_exports_dtype_stop_all_ranks_and_can_be_saved(job):
    save_tiny_model("llama", job.model, torch.float16)
    run_on_ranks(2, run_into, job, 1e5, "", "too large for float16 .*--dtype float32", timeout=60)
    with pytest.raises(UserError, match="too large for float16"):
        export(job.output, job.folder / "out")
    export(job.output, job.folder / "out", "float32")


@pytest.mark.parametrize(
    "path", ["x" * 300, "a/" * 3000, "~no-such-user/run", "job.yaml/run"], ids=lambda path: path[:9]
)
def test_a_path_that_cannot_be_used_is_refused(job, monkeypatch, path):
    monkeypatch.chdir(job.folder)
    job.run("step_scheduler.max_steps=1")
    for attempt in (
        lambda: job.run(f"output_dir={path}"),
        lambda: job.run(f"checkpoint.restore_from={path}"),
        lambda: job.run(f"model.pretrained_model_name_or_path=./{path}"),
        lambda: export(path, "out"),
        lambda: export(job.output, path),
    ):
        with pytest.raises(UserError):
            attempt()


@contextmanager
def as_an_ordinary_user(folder):
    """Permissions do not bind root, as whom tests often run."""
    if os.getuid() != 0:
        yield
        return
    for path in (folder, *folder.rglob("*")):
        os.chown(path, NOBODY, NOBODY)
    os.setresuid(NOBODY, NOBODY, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)


def resume_without_permission(folder):
    job = Job.create(folder)
    os.environ["MESHTUNE_CACHE"] = str(folder / "cache")
    job.run("step_scheduler.max_steps=1")
    export(job.output, folder / "out")
    before = contents(job.output)
    checkpoint = job.output / "checkpoints/step_1"
    for path, mode in ((job.output, 0o555), (checkpoint.parent, 0o555), (checkpoint, 0), (checkpoint / ".metadata", 0)):
        path.chmod(mode)
        for attempt in (job.run, partial(export, job.output, path / "out" if mode else folder / "again")):
            with as_an_ordinary_user(folder), pytest.raises(UserError, match=r"cannot write to|Permission denied"):
                attempt()
        path.chmod(0o755)
    assert contents(job.output) == before


def test_a_folder_without_permission_is_refused_and_left_as_it_is():
    with tempfile.TemporaryDirectory() as folder:  # Only its owner may enter pytest's.
        run_on_ranks(1, resume_without_permission, Path(folder), timeout=60)
