import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from meshtune import load_config
from meshtune.cli import main
from tests.functional_tests.slurm_stand_ins import install, run_job

AWKWARD = """a b'c"d $(touch made) `touch made` $HOME; #é"""


@pytest.fixture
def slurm(tmp_path, monkeypatch, capsys):
    """Runs `meshtune slurm` on a config with these lines added, and returns the exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(*words, lines=""):
        Path("job.yaml").write_text(f"model: {{pretrained_model_name_or_path: m}}\ndataset: {{path: d.csv}}\n{lines}")
        try:
            code = main(["slurm", "--config", "job.yaml", *words])
        except SystemExit as error:
            code = error.code
        return code, *capsys.readouterr()

    return run


def directives(script):
    return [shlex.split(line)[1] for line in script.splitlines() if line.startswith("#SBATCH")]


def fake_python(folder, body):
    install(folder, trainer=body)
    return f"slurm.python={folder}/trainer"


def test_the_section_becomes_directives_and_a_dry_run_writes_nothing(slurm, tmp_path):
    section = "slurm: {nodes: 2, gpus_per_node: 8, time: 12:00:00, account: lab, sbatch_options: {mem: 0, x11: true}}"
    code, script, _ = slurm("--dry-run", "distributed.tp_size=16", lines=section)
    assert code == 0
    wanted = "--nodes=2 --gpus-per-node=8 --time=12:00:00 --account=lab --mem=0 --x11 --signal=USR1@300 --requeue"
    assert {*wanted.split(), f"--output={tmp_path}/runs/job/slurm/%j.log"} <= set(directives(script))
    assert "--nnodes=2 --nproc-per-node=8" in script
    assert [path.name for path in tmp_path.iterdir()] == ["job.yaml"]
    subprocess.run([Path(sys.executable).with_name("shellcheck"), "-"], input=script, text=True, check=True)


@pytest.mark.parametrize(
    ("section", "memory"),
    [
        ("{}", ["--mem=0"]),
        ("{sbatch_options: {mem: 200G}}", ["--mem=200G"]),
        ("{sbatch_options: {mem_per_gpu: 80G}}", ["--mem-per-gpu=80G"]),
        ("{sbatch_options: {mem: false}}", []),
        ("{cpus_per_node: 4}", []),
    ],
)
def test_whole_nodes_come_with_all_their_memory(slurm, section, memory):
    script = slurm("--dry-run", lines=f"slurm: {section}")[1]
    assert [option for option in directives(script) if option.startswith("--mem")] == memory


def test_the_shipped_example_asks_for_all_memory(capsys):
    example = Path(__file__).parents[3] / "examples/llm_finetune/continued_pretraining_slurm.yaml"
    assert main(["slurm", "--config", str(example), "--dry-run", "dataset.path=corpus"]) == 0
    assert {"--exclusive", "--mem=0"} <= set(directives(capsys.readouterr().out))


@pytest.mark.parametrize(
    ("time", "limit", "signal"),
    [("00:05:00", "00:05:00", 75), ("4:00:00", "04:00:00", 300), ("90m", "01:30:00", 300), ("36h", "1-12:00:00", 300)],
)
def test_time_limits(slurm, time, limit, signal):
    for script in (slurm("--dry-run", lines=f"slurm:\n  time: {time}")[1], slurm("--print", f"slurm.time={time}")[1]):
        assert {f"--time={limit}", f"--signal=USR1@{signal}"} <= set(directives(script))


def test_users_text_reaches_the_job_as_it_is(slurm, tmp_path):
    system = f"{AWKWARD}\nEND_OF_CONFIG\n#SBATCH --nodes=9\ntouch made"
    section = {"job_name": AWKWARD, "container_image": AWKWARD, "env_vars": {"NOTE": f"{AWKWARD}\n"}}
    section |= {"extra_mounts": [f"/{AWKWARD}:/data:ro"]}
    trainer = fake_python(tmp_path / "bin", 'printf "%s\\0" "$NOTE" "${RANK-none}" "$@"')
    words = [trainer, f"output_dir={AWKWARD}", f"dataset.system={system}"]
    script = slurm("--dry-run", *words, lines=f"slurm: {json.dumps(section)}")[1]
    assert f"--job-name={AWKWARD}" in directives(script)

    result, _ = run_job(script, tmp_path / "bin", RANK="0")
    note, rank, *arguments = result.stdout.split("\0")
    assert (note, rank) == (f"{AWKWARD}\n", "none")
    assert load_config(arguments[arguments.index("--config") + 1]) == load_config("job.yaml", words)
    options = (tmp_path / "bin/srun.log").read_text().split("\0")
    assert f"--container-image={AWKWARD}" in options
    assert f"--container-mounts={tmp_path}:{tmp_path},/{AWKWARD}:/data:ro" in options
    assert not list(tmp_path.rglob("made"))


@pytest.mark.parametrize(
    ("status", "saves", "requeue", "is_requeued"),
    [(138, True, True, True), (138, False, True, False), (138, True, False, False), (1, True, True, False)],
)
def test_only_a_job_that_has_saved_at_its_time_limit_is_requeued(slurm, tmp_path, status, saves, requeue, is_requeued):
    (tmp_path / "runs/job/checkpoints/step_1").mkdir(parents=True)
    trainer = fake_python(tmp_path / "bin", f"mkdir -p runs/job/checkpoints/step_{1 + saves}; exit {status}")
    result, told = run_job(slurm("--dry-run", trainer, f"slurm.requeue={requeue}")[1], tmp_path / "bin")
    assert (result.returncode, told) == (status, ["requeue 7"] * is_requeued)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("slurm.hf_token=abc", "export HF_TOKEN"),
        ("slurm.env_vars.WANDB_API_KEY=abc", "export HF_TOKEN"),
        ("slurm.env_vars.NOTE=${oc.env:HF_TOKEN}", "the value of HF_TOKEN"),
        ("dataset.system=https://me:made-up@example.invalid", "a URL with a password"),
        ("slurm.env_vars={A B: 1}", "not a name"),
        ("slurm.job_name=a\nb", "line breaks"),
        ("slurm.sbatch_options.nodes=3", "other keys"),
        ("slurm.time=30", "Use 90m"),
        ("slurm={time: 30}", "Use 90m"),
        ("slurm={time: 5m, signal_seconds: 300}", "no time to train"),
        ("slurm.extra_mounts=[data]", "two absolute paths"),
        ("distributed.tp_size=2", "slurm.nodes x slurm.ntasks_per_node"),
        ("overwrite=true", "start afresh"),
        ("checkpoint.enabled=false", "slurm.requeue"),
    ],
)
def test_refusals(slurm, monkeypatch, override, message):
    monkeypatch.setenv("HF_TOKEN", "hf_made_up_for_a_test")
    code, script, error = slurm("--dry-run", override)
    assert (code, script) == (2, "")
    assert message in error and "hf_made_up" not in error


def test_submitting(slurm, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", install(tmp_path / "bin", sbatch="cat >> submitted; echo '41;east'"))
    script = slurm("--dry-run")[1]
    assert slurm()[:2] == (0, "41\n")
    assert Path("submitted").read_text() == Path("runs/job/slurm/41.sbatch").read_text() == script

    assert slurm("--multirun", "seed=1,2")[:2] == (0, "41\n41\n")
    assert all(f"\nseed: {seed}\n" in Path(f"runs/job/seed={seed}/slurm/41.sbatch").read_text() for seed in (1, 2))

    install(tmp_path / "bin", sbatch="echo 'invalid partition specified' >&2; exit 1")
    code, _, error = slurm()
    assert code == 2 and "invalid partition" in error

    monkeypatch.setenv("PATH", "")
    code, _, error = slurm()
    assert code == 2 and "--dry-run" in error
