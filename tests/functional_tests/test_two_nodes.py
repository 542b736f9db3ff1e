"""The script of `meshtune slurm`, run with two torchrun agents on this machine as its nodes."""

import socket

import pytest

from meshtune.cli import main
from tests.functional_tests.slurm_stand_ins import run_job
from tests.harness import results
from tests.ranks import run_on_ranks


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_a_job_stopped_at_its_time_limit_and_requeued_ends_with_the_unbroken_runs_weights(job, capsys):
    optimizer = "optimizer._target_=tests.functional_tests.slurm_stand_ins.AdamWithTimeLimit"
    words = [optimizer, "slurm.nodes=2", f"slurm.master_port={free_port()}", "slurm.env_vars.OMP_NUM_THREADS=1"]
    assert main(["slurm", "--config", str(job.yaml), "--dry-run", *words]) == 0
    script = capsys.readouterr().out
    run_on_ranks(2, job.run, f"{optimizer} output_dir={job.folder}/unbroken")
    job.yaml.write_text("edited while the job waits in the queue")

    first, told = run_job(script, job.folder / "slurm", TIME_LIMIT_IN_STEP="2")
    assert (first.returncode, told) == (138, ["requeue 7"]), first.stderr
    assert "dp 2 on cpu" in first.stderr and "Traceback" not in first.stderr
    assert job.checkpoint_names() == ["step_2"] and not (job.output / "final").exists()

    second, told = run_job(script, job.folder / "slurm")
    assert (second.returncode, told) == (0, ["requeue 7"]), second.stderr
    assert "Resuming from" in second.stderr
    assert results(job) == results(job, job.folder / "unbroken")
    assert [line["loss"] for line in job.metrics()] == pytest.approx(job.expected().losses, rel=1e-5)
