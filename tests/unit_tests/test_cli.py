import os
import pty
import subprocess
import sys

import pytest
import yaml

from meshtune.cli import main


def meshtune(*words, **options):
    command = [sys.executable, "-m", "meshtune", *map(str, words)]
    return subprocess.run(command, text=True, timeout=200, **options or {"capture_output": True})


def test_config_prints_only_yaml_and_ignores_the_world_size(job, capsys):
    assert main(["config", "--config", str(job.yaml), "--distributed.dp_size", "64"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["distributed"]["dp_size"] == 64


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--seeed", "1"], "Did you mean 'seed'?"),
        (["--nproc-per-node", "3", "distributed.dp_replicate_size=2"], "one of: 1, 3"),
        (["distributed.dp_size=2"], "--nproc-per-node 2"),
    ],
)
def test_a_mistake_exits_with_2_and_one_line(job, words, message):
    result = meshtune("train", "--config", job.yaml, *words)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr
    assert not job.output.exists()


def test_launched_ranks_train_as_one_process_does_and_an_error_on_one_ends_all(job):
    job.yaml.write_text(job.yaml.read_text() + "recipe: TrainFinetuneRecipeForNextTokenPrediction\n")
    first = meshtune("train", "--config", job.yaml, "--nproc-per-node", 2, "step_scheduler.num_epochs=1")
    assert first.returncode == 0, first.stderr
    assert "dp 2 on cpu" in first.stderr
    assert "torchao" not in first.stderr and "_pytree" not in first.stderr
    assert first.stderr.count("is a NeMo Automodel config") == first.stderr.count("step 3/3  loss") == 1
    assert [line["loss"] for line in job.metrics()] == pytest.approx(job.expected().losses, rel=1e-5)

    # Only rank 0 finds that it cannot write there, while rank 1 goes on to wait for it.
    second = meshtune("train", "--config", job.yaml, "--nproc-per-node", 2, f"output_dir={job.yaml}/run")
    assert second.returncode == 2
    assert second.stderr.count("cannot write to") == 1
    assert "Traceback" not in second.stderr


def test_report_overlays_the_runs_that_it_is_given(job, tmp_path):
    job.run("step_scheduler.max_steps=1")
    job.run(f"step_scheduler.max_steps=1 seed=987654 output_dir={tmp_path / 'other'}")
    assert main(["report", str(job.output), str(tmp_path / "other"), "--output", str(tmp_path / "both.html")]) == 0
    assert "987654" in (tmp_path / "both.html").read_text()


def test_a_terminal_gets_a_progress_bar(job):
    screen, terminal = pty.openpty()
    result = meshtune(
        "train", "--config", job.yaml, stderr=terminal, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    )
    shown = os.read(screen, 1 << 16).decode()
    assert result.returncode == 0
    assert all(part in shown for part in ("━", "3/3", "loss", "tokens/s", "left"))


def test_nproc_per_node_is_not_ignored_where_a_scheduler_has_set_the_rank(job):
    environment = os.environ | {"RANK": "0", "WORLD_SIZE": "2"}
    result = meshtune("train", "--config", job.yaml, "--nproc-per-node", 8, env=environment, capture_output=True)
    assert result.returncode == 2
    assert "RANK and WORLD_SIZE are set" in result.stderr
