import os
import signal
import sys
from functools import partial

import pytest

from meshtune import UserError, command_line, load_config
from meshtune.cli import main
from meshtune.components.errors import RunError, Stopped
from meshtune.components.launch.sweep_syntax import expand
from meshtune.recipes import sweep


@pytest.mark.parametrize(
    ("words", "key", "values"),
    [
        (["optimizer.lr=1e-5,3e-5"], "optimizer.lr", [1e-5, 3e-5]),
        (["--seed", "range(1,6,2)"], "seed", [1, 3, 5]),
        (["--seed=choice(2,1,2)", "dataset.prompt={text}"], "seed", [2, 1]),
        (["dataset.system='Yes, {a}',Two words,null"], "dataset.system", ["Yes, {a}", "Two words", None]),
        (["dataset.system='a, b'", "seed=1,2"], "dataset.system", ["a, b", "a, b"]),
        (
            ["peft.target_modules=[q_proj,'v_proj'],[o_proj]"],
            "peft.target_modules",
            [("q_proj", "v_proj"), ("o_proj",)],
        ),
        (["distributed=ddp,fsdp2"], "distributed.strategy", ["ddp", "fsdp2"]),
    ],
)
def test_hydras_syntax(words, key, values):
    configs = [load_config("smollm2_cpu", ["dataset.path=d.csv", *point.overrides]) for point in expand(words)]
    section, _, name = key.rpartition(".")
    assert [getattr(getattr(config, section) if section else config, name) for config in configs] == values


def test_each_combination_has_one_plain_folder_name_in_any_order():
    names = [point.name for point in expand(["seed=1,2", "dataset.path=../a/b,.._a_b,.._A_b"])]
    assert len({name.lower() for name in names}) == 6 and not any("/" in name for name in names)
    assert set(names) == {point.name for point in expand(["dataset.path=.._A_b,.._a_b,../a/b", "seed=2,1"])}


@pytest.mark.parametrize("word", ["seed=1", "seed=interval(1,2)", "seed=range(1,", "a={x},{y}", "seed=range(9999)"])
def test_what_is_no_sweep_is_refused(word):
    with pytest.raises(UserError):
        expand([word])


def test_a_sweep_outlives_failed_runs_resumes_and_ends_with_a_table(job, monkeypatch, capsys):
    trained = []

    def in_this_process(words, _stop):
        trained.append(words)
        try:
            return main(words[3:])
        except SystemExit as error:
            return error.code

    def run(*words):
        with pytest.raises(SystemExit, match="1"):
            main(["train", "-c", str(job.yaml), "--multirun", "dataset.validation_share=0.2", *words])
        return [line.split() for line in capsys.readouterr().out.strip().splitlines()[1:]]

    monkeypatch.setattr(sweep, "_exit_code", in_this_process)
    diverged, invalid, slow, fast = run("optimizer.lr=1e300,-1,0,0.001")
    assert (diverged[:5], invalid[:3]) == (["1e+300", "failed:", "exit", "code", "1"], ["-1", "failed:", "invalid"])
    for row in (slow, fast):
        folder = job.output / f"optimizer.lr={row[0]}"
        losses = [f"{job.metrics(key, folder)[-1][key]:.4f}" for key in ("loss", "val_loss")]
        assert row[1:5] == ["finished", "2", *losses]
        assert job.metrics("lr", folder)[0]["lr"] == float(row[0])
    assert [row[-1] == "lowest" for row in (slow, fast)] == [float(slow[4]) < float(fast[4]), fast[4] < slow[4]]

    before = job.metrics("loss", folder)
    assert run("optimizer.lr=0.001,-1", "step_scheduler.num_epochs=2")[0][:3] == ["0.001", "finished", "4"]
    assert job.metrics("loss", folder)[:2] == before

    trained.clear()
    for _ in range(2):
        assert run("seed=1,-1", "checkpoint.enabled=false")[0][1] == "finished"
        (job.output / "seed=1" / ".sweep_receipt").unlink(missing_ok=True)  # As an earlier release left the folder.
    assert len(trained) == 1

    trained.clear()
    settled = "seed=2,-1", "checkpoint.enabled=false", "model.processor={}"  # The run saves null, as it has no tower.
    assert [run(*settled)[0][1] for _ in range(2)] == ["finished"] * 2 and len(trained) == 1
    assert run(*settled, "optimizer.lr=0.5")[0][1] == "failed:"
    assert main([*trained[-1][3:], "--overwrite"]) == 0
    assert run(*settled)[0][1] == "failed:"


def test_a_killed_run_fails_alone_and_a_signal_stops_the_sweep(job, capsys, caplog):
    runs = sweep.runs_of(["seed=1,2,3"], partial(load_config, job.yaml))
    with pytest.raises(RunError, match="1 of 3"):
        sweep.sweep(runs, ["bash", "-c", "[[ $1 != seed=1 ]] || kill -KILL $$", "train"])
    assert [run.status for run in runs] == ["failed: exit code 137", "finished", "finished"]
    assert "token_budget" in caplog.text

    runs = sweep.runs_of(["seed=1,2"], partial(load_config, job.yaml))
    with pytest.raises(Stopped) as stop:
        sweep.sweep(runs, ["bash", "-c", f"kill -TERM {os.getpid()}; exec sleep 600", "train"])
    assert stop.value.exit_code == 128 + signal.SIGTERM
    assert [run.status for run in runs] == ["stopped", "not started"]


def test_a_training_script_is_started_again_for_each_run(job, monkeypatch, capfd):
    script = job.folder / "script.py"
    script.write_text("import sys; print(*sys.argv[1:])")
    monkeypatch.setattr(sys, "argv", [str(script), "-c", str(job.yaml), "-m", "seed=1,2"])
    monkeypatch.setattr(sys, "orig_argv", ["python", "-S", *sys.argv])
    with pytest.raises(SystemExit, match="0"), command_line():
        pytest.fail("the sweep itself does not train")
    started = [f"--config={job.yaml} seed={seed} output_dir={job.output}/seed={seed}" for seed in (1, 2)]
    assert capfd.readouterr().out.splitlines()[:2] == started
