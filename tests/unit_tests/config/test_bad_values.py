"""No mistake in a config or a path ends in a traceback. Values are drawn at random, and nothing is ever contacted."""

import errno
import os
import random
import shutil
import socket
from pathlib import Path

import datasets
import huggingface_hub.constants
import pytest
from safetensors import safe_open

from meshtune.cli import main
from meshtune.components.config import validation
from meshtune.components.config.schema import Config, ModelConfig
from meshtune.components.config.targets import blaming_model_settings
from meshtune.components.errors import RunError, UserError, explaining_os_errors
from tests.harness import Job
from tests.tiny_models import random_rows

LONG, HUGE = "x" * 300, "9" * 23
# As YAML. None names a place outside the working folder.
VALUES = [
    *("0", "-1", "1", "3", "0.5", "-0.5", "1e-400", "1e30", "1e400", ".nan", "-.inf", HUGE, f"-{HUGE}", "9" * 5000),
    *(
        "0x",
        "1:30",
        "²",
        "true",
        "off",
        "null",
        "none",
        "''",
        "' '",
        "word",
        "a.b",
        "a:b",
        "a,b",
        ",",
        "é😀",
        "%s",
        ".",
    ),
    *("'*_proj'", "'('", "'a{99999999999}'", "'**'", "'{'", "'{0}'", "'{a.b[}'", "'{% if'", "'{{ 1 / 0 }}'", "'\\'"),
    *("~nouser", "~nouser/a", LONG, f"{LONG}.json", "a/" * 3000, "job.yaml", "job.yaml/a", "loop", "loop/a", "a.py:b"),
    *('"a\\0b"', '"\\ud800"', '"a\\nb"', "???", "'${'", "'${none}'", "'${oc.env:UNSET}'", "'${a:b}'", "'${model}'"),
    *(
        "[]",
        "[[]]",
        "[null]",
        "[1, a]",
        "[0.9]",
        "[{}]",
        "{}",
        "{a: b}",
        "{1: 2}",
        "{null: 1}",
        "{[a]: b}",
        "{a: {b: []}}",
    ),
    *("!!int abc", "!!float ''", "!!bool maybe", "!!binary aGk=", "!!set {a}", "!!timestamp 1", "!!map [a]", "!own a"),
    *("!!int [1]", "!!python/name:len", "*unset", "&a [*a]", "{<<: 1}", "[", "'", "@", "=", "a: b: c", "2024-13-45"),
]
MODEL_SETTINGS = [
    *("hidden_act", "hidden_size", "intermediate_size", "vocab_size", "head_dim", "num_hidden_layers", "dtype"),
    *("num_attention_heads", "num_key_value_heads", "attention_dropout", "rms_norm_eps", "initializer_range"),
    *("max_position_embeddings", "pad_token_id", "eos_token_id", "tie_word_embeddings", "model_type"),
    *("rope_parameters", "rope_parameters.rope_type", "rope_parameters.rope_theta"),
]
SERVICES = ("wandb", "mlflow", "tensorboard", "slurm")
KEYS = [
    *validation._all_keys(Config),
    *("defaults", "optimizer.betas", "optimizer.eps", "optimizer.weight_decay", "optimizer.foreach"),
    *("distributed.tp_plan.o_proj", "slurm.env_vars.A", "slurm.sbatch_options.mem", "mlflow.tags.a"),
]
AUTOMODEL_KEYS = [
    *("recipe", "rng", "rng.seed", "loss_fn", "loss_fn._target_", "dataloader", "dataloader.shuffle", "fp8"),
    *("dataloader.collate_fn", "autopipeline.pp_schedule", "distributed_config._target_", "distributed.mp_policy"),
    *("model._target_", "model.torch_dtype", "model.backend", "model.config._target_", "model.config.model_type"),
    *("dataset.tokenizer", "dataset.dataset_name", "dataset.seq_length", "dataset.column_mapping", "dataset.paths"),
    *("dataset.column_mapping.answer", "dataset.num_samples", "checkpoint.checkpoint_dir", "lr_scheduler.max_lr"),
    *("peft.match_all_linear", "validation_dataset_b", "wandb.save_dir"),
]
AUTOMODEL_DATA = [
    "make_squad_dataset",
    "ColumnMappedTextInstructionDataset",
    "MegatronPretraining",
    "MockIterableDataset",
]


@pytest.fixture
def job(tmp_path, monkeypatch):
    return offline_job(tmp_path, monkeypatch)


def offline_job(folder, monkeypatch):
    def refuse(*arguments, **_):
        pytest.fail(f"the network was used: {arguments}")

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    job = Job.create(folder, rows=random_rows(3, longest=8))
    (folder / "loop").symlink_to("loop")
    monkeypatch.chdir(folder)
    return job


def exit_code(*words):
    try:
        return main(list(map(str, words)))
    except SystemExit as exit:
        return exit.code


def in_block_style(key, value):
    parts = key.split(".")
    return "\n".join(f"{'  ' * depth}{part}:" for depth, part in enumerate(parts)) + f" {value}\n"


def random_arguments(generator, job, keys, values=VALUES, dialects=True):
    """One random value, on the command line, in a file, or in a file that the config includes."""
    key, value = generator.choice(keys), generator.choice(values)
    way = generator.choice(["override", "file", "included", *(["automodel"] * 3 * dialects)])
    if way == "override":
        return ["--config", job.yaml, f"{key}={value}"]
    if way == "automodel":
        key = generator.choice([key, generator.choice(AUTOMODEL_KEYS)])
        Path("base.yaml").write_text(
            "recipe: TrainFinetuneRecipeForNextTokenPrediction\nmodel: {pretrained_model_name_or_path: model}\n"
            f"dataset: {{_target_: nemo_automodel.{generator.choice(AUTOMODEL_DATA)}}}\nlr_scheduler: {{min_lr: 0}}"
        )
        return ["--config", "base.yaml", f"{key}={value}"]
    Path("case.yaml").write_text(f"defaults: [job]\n{in_block_style(key, value)}", encoding="utf-8")
    Path("outer.yaml").write_text("defaults: [case]")
    return ["--config", "case.yaml" if way == "file" else "outer.yaml"]


def assert_ends_well(capsys, words):
    """A random value may be a good one, or one that makes the run diverge. Any other exception fails the test."""
    print(words, Path("case.yaml").exists() and Path("case.yaml").read_text(encoding="utf-8"))
    code, message = exit_code(*words), capsys.readouterr().err
    assert code == 0 or ("error: " in message and (code == 2 or "optimizer.lr" in message)), (words, code, message)
    return code


def test_random_values_are_taken_or_refused_by_config(job, capsys):
    generator = random.Random(0)
    codes = [assert_ends_well(capsys, ["config", *random_arguments(generator, job, KEYS)]) for _ in range(120)]
    assert codes.count(2) > 80 and codes.count(0) > 3


def test_random_values_are_trained_with_or_refused(job, capsys):
    generator, codes = random.Random(0), []
    keys = [key for key in KEYS if not key.startswith(SERVICES)] + [f"model.overrides.{key}" for key in MODEL_SETTINGS]
    while len(codes) < 10:
        arguments = random_arguments(generator, job, keys, VALUES[:50], dialects=False)
        if assert_ends_well(capsys, ["config", *arguments]) == 0:
            codes.append(assert_ends_well(capsys, ["train", *arguments]))
            shutil.rmtree(job.output, ignore_errors=True)
    assert 2 in codes


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("peft.target_modules=*_proj", "Write .*_proj"),
        ("output_dir=~runs", "output_dir: '~runs' means the home of a user 'runs'"),
        (f"dataset.path={LONG}", "dataset.path: the path is too long"),
        ("checkpoint.restore_from=a\0b", "checkpoint.restore_from: has '\\x00'"),
        ("dataset.path=caf\udce9.csv", "dataset.path: has '\\udce9'"),
        *(
            (f"{key}={HUGE}", f"{key}: this number is too large")
            for key in ("dataset.limit", "step_scheduler.max_steps")
        ),
        (f"distributed.dp_replicate_size={2**62}", "less than or equal to 1048576"),
        (f"peft.dim={2**63 - 1}", "peft: "),
        ("dataset.chat_template=~nouser/a", "~"),
        ("seed=!!int abc", "cannot read 'abc' as int"),
        ("model.overrides.hidden_act=gelu2", "'gelu2'"),
        ("model.overrides.attention_dropout=2", "attention_dropout: should be a probability"),
        ("model.overrides.dtype=int8", "dtype: should be one of float32"),
        ("model.overrides.num_hidden_layers=1000000000", "should be at most 10,000"),
        ("model.overrides.rope_parameters.rope_theta=a", "model.overrides"),
    ],
)
def test_a_mistake_is_named_before_the_run_starts(job, capsys, override, words):
    assert exit_code("train", "--config", job.yaml, override) == 2
    assert words in capsys.readouterr().err
    assert not (job.output / "config.yaml").exists()


def test_a_run_may_be_endless_but_for_its_time_limit(job):
    overrides = f"step_scheduler.num_epochs={2**63 - 1}", "step_scheduler.max_time=0.001"
    assert exit_code("train", "--config", job.yaml, *overrides) == 0


def test_settings_that_fail_only_in_the_models_forward_are_blamed(job, capsys):
    model = "{model_type: llama, vocab_size: 127, hidden_size: 64, intermediate_size: 8, num_hidden_layers: 1}"
    overrides = ["model.pretrained_model_name_or_path=null", f"model.config={model}", "model.overrides.head_dim=8"]
    assert exit_code("train", "--config", job.yaml, *overrides, "model.overrides.num_key_value_heads=3") == 2
    assert "model.config and model.overrides: the model fails with these settings" in capsys.readouterr().err


def test_a_failure_outside_the_model_is_not_blamed_on_its_settings():
    model = ModelConfig(pretrained_model_name_or_path="a", overrides={"hidden_act": "gelu"})
    with pytest.raises(ZeroDivisionError), blaming_model_settings(model):
        raise ZeroDivisionError


@pytest.mark.parametrize("path", ["~nouser/a", LONG, "a\0b", "loop/a", "job.yaml/a"], ids=lambda path: repr(path[:12]))
def test_a_bad_path_in_any_commands_arguments_exits_with_2(job, path):
    commands = [
        ["config", "--config", path],
        ["data", "--config", job.yaml, "--dump", path],
        ["export", path, "--output", "new"],
        ["generate", path],
        ["report", path],
    ]
    assert [exit_code(*words) for words in commands] == [2] * len(commands)


@pytest.mark.parametrize("text", ["seed: [", "seed: !!int abc", "a: &a [*a]"])
def test_a_runs_config_that_was_edited_badly_stops_generate_and_is_left_out_of_the_report(job, caplog, text):
    (job.output / "final").mkdir(parents=True)
    (job.output / "metrics.jsonl").write_text('{"step": 1, "loss": 1.0}\n')
    (job.output / "config.yaml").write_text(text)
    assert (exit_code("generate", job.output), exit_code("report", job.output)) == (2, 0)
    assert "The report leaves out" in caplog.text


def test_a_file_that_safetensors_cannot_open_becomes_a_message(tmp_path):
    with pytest.raises(UserError, match=r"absent\.safetensors"), explaining_os_errors():
        safe_open(tmp_path / "absent.safetensors", "pt")


@pytest.mark.parametrize(
    ("number", "raised"),
    [(errno.EACCES, UserError), (errno.EROFS, UserError), (errno.ENOSPC, RunError), (errno.ECONNRESET, OSError)],
)
def test_the_systems_errors_about_a_file_become_messages(number, raised):
    with pytest.raises(raised, match="some/file") as error, explaining_os_errors():
        raise OSError(number, os.strerror(number), "some/file")
    assert os.strerror(number) in str(error.value) and isinstance(error.value, UserError) == (raised is UserError)
