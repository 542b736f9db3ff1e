"""Kills, signals and full disks."""

import os
import resource
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

from meshtune.components.checkpoint import storage
from meshtune.components.errors import RunError
from meshtune.recipes.trainer import Trainer
from tests.functional_tests.random_kills import survive_kills, wait_for
from tests.harness import results
from tests.ranks import run_on_ranks
from tests.sweeps import exhaustive


@pytest.mark.parametrize("world_size", [2, *exhaustive(1)])
def test_random_kills(job, world_size):
    phases = survive_kills(job, world_size, kills=4, seed=0)
    assert phases.total() - phases["after export"] >= 3, f"too few kills met a run at work: {phases}"


def die_while_saving_step_4(job, overrides):
    save = storage.save

    def fatal(folder, *arguments):
        save(folder, *arguments)
        if "step_4" in folder.name:
            os.kill(os.getpid(), signal.SIGKILL)

    storage.save = fatal
    job.run(overrides)


def test_an_interrupted_save_does_not_count_and_is_made_again(job):
    overrides = "step_scheduler.ckpt_every_steps=2 step_scheduler.max_steps=6"
    run_on_ranks(1, job.run, f"{overrides} output_dir={job.folder}/unbroken")
    with pytest.raises(AssertionError):
        run_on_ranks(1, die_while_saving_step_4, job, overrides)
    assert job.checkpoint_names() == [".step_4.partial", "step_2"]
    run_on_ranks(1, job.run, overrides)
    assert job.checkpoint_names() == ["step_4", "step_6"]
    assert results(job) == results(job, job.folder / "unbroken")


def test_training_goes_on_while_a_save_is_written_and_does_not_change_it(job, monkeypatch):
    save, compute, trained_on = storage.save, Trainer.compute_gradients, threading.Event()

    def late_save(*arguments):
        assert trained_on.wait(30), "training waited for the save"
        save(*arguments)

    def noting(trainer, step):
        if step == 4:
            trained_on.set()
        return compute(trainer, step)

    overrides = "step_scheduler.max_steps=4 step_scheduler.ckpt_every_steps=2"
    monkeypatch.setattr(storage, "save", late_save)
    monkeypatch.setattr(Trainer, "compute_gradients", noting)
    job.run(overrides)
    job.run(f"{overrides} checkpoint.restore_from={job.output}/checkpoints/step_2 output_dir={job.folder}/branch")
    assert results(job) == results(job, job.folder / "branch")


def run_with_a_full_disk_on_the_last_rank(job, limit, overrides, step):
    if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    with pytest.raises(RunError, match=rf"Could not save .*step_{step}: File too large\. No earlier checkpoint"):
        job.run(overrides)


@pytest.mark.parametrize(("world_size", "limit"), [(1, 50_000), (2, 20_000), *exhaustive((1, 20_000), (2, 50_000))])
def test_a_failed_save_fails_every_rank_and_loses_nothing(job, world_size, limit):
    job.run("step_scheduler.max_steps=1")
    run_on_ranks(world_size, run_with_a_full_disk_on_the_last_rank, job, limit, "step_scheduler.ckpt_every_steps=1", 2)
    assert job.checkpoint_names() == ["step_1"]
    job.run()
    assert [line["loss"] for line in job.metrics()] == pytest.approx(job.expected().losses, rel=1e-5)


def test_the_model_is_written_even_if_its_last_checkpoint_does_not_fit(job):
    run_on_ranks(2, run_with_a_full_disk_on_the_last_rank, job, 50_000, "", 3)
    assert job.checkpoint_names() == []
    assert job.final_weights()


@contextmanager
def launched(job):
    """An endless two-rank run under our launcher, once it has a checkpoint. Yields it and its ranks' process ids."""
    overrides = ["step_scheduler.max_steps=100000", "step_scheduler.ckpt_every_steps=3", "checkpoint.keep_last=null"]
    command = [sys.executable, "-m", "meshtune", "train", "-c", job.yaml, "--nproc-per-node=2", *overrides]
    with (job.folder / "log").open("w") as log, subprocess.Popen(command, stderr=log) as launcher:
        try:
            wait_for(job.output / "checkpoints/step_3", seconds=120)
            ranks = subprocess.check_output(["pgrep", "-P", str(launcher.pid)]).split()
            yield launcher, [int(pid) for pid in ranks]
        finally:
            launcher.kill()


def test_the_launcher_passes_on_sigusr1_and_waits_for_the_checkpoint(job):
    with launched(job) as (launcher, _):
        launcher.send_signal(signal.SIGUSR1)
        assert launcher.wait(60) == 128 + signal.SIGUSR1
    log = (job.folder / "log").read_text()
    assert "Run the same command to go on" in log and "Traceback" not in log
    assert (job.output / f"checkpoints/step_{job.metrics()[-1]['step']}").is_dir()


def test_one_rank_dying_ends_all_with_a_message(job):
    with launched(job) as (launcher, ranks):
        os.kill(ranks[1], signal.SIGKILL)
        assert launcher.wait(60) == 1
    log = (job.folder / "log").read_text()
    assert "Rank 1 was killed by SIGKILL" in log and "Traceback" not in log
    job.run(f"step_scheduler.max_steps={job.metrics()[-1]['step'] + 1}")


def test_a_killed_launcher_leaves_no_rank_and_no_lock(job):
    with launched(job):
        pass
    last = job.metrics()[-1]["step"] + 100
    job.run(f"step_scheduler.max_steps={last}")
    assert [line["step"] for line in job.metrics()] == list(range(1, last + 1))
