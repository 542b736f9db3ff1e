"""The spellings of `slurm.time` and `step_scheduler.max_time`."""

import pytest

from meshtune import UserError, load_config
from meshtune.components.config.loader import to_yaml

KEYS = {"model": {"pretrained_model_name_or_path": "a/b"}, "dataset": {"path": "c/d"}}
JOB = "model: {pretrained_model_name_or_path: a/b}\ndataset: {path: c/d}\n"
AUTOMODEL = "recipe: TrainFinetuneRecipeForNextTokenPrediction\n"


@pytest.mark.parametrize(
    ("text", "seconds", "limit"),
    [
        ("90s", 90, "00:01:30"),
        ("90m", 5400, "01:30:00"),
        ("4320m", 259200, "3-00:00:00"),
        ("1.5h", 5400, "01:30:00"),
        ("4 h", 14400, "04:00:00"),
        ("2d", 172800, "2-00:00:00"),
        ("00:05:00", 300, "00:05:00"),
        ("1:12:00", 4320, "01:12:00"),
        ("1:5:3", 3903, "01:05:03"),
        ("36:00:00", 129600, "1-12:00:00"),
        ("2-03:04:05", 183845, "2-03:04:05"),
        ("72:00", 4320, "01:12:00"),
    ],
)
def test_a_duration_means_the_same_bare_quoted_and_as_an_override(load, text, seconds, limit):
    configs = [
        load(f"{JOB}step_scheduler:\n  max_time: {value}\nslurm:\n  time: {value}") for value in (text, f"'{text}'")
    ]
    configs.append(load(JOB, f"step_scheduler.max_time={text}", f"slurm.time={text}"))
    assert {(config.step_scheduler.max_time, config.slurm.time) for config in configs} == {(seconds, limit)}


def test_a_limit_that_yaml_reads_as_a_number_survives_translating_and_saving(load):
    config = load(f"{AUTOMODEL}{JOB}slurm:\n  time: 12:00:00")
    assert config.slurm.time == load(to_yaml(config)).slurm.time == "12:00:00"


@pytest.mark.parametrize("number", [30, 3599])
def test_a_bare_number_is_seconds_of_training_and_no_limit_for_slurm(load, number):
    assert load(f"{JOB}step_scheduler: {{max_time: {number}}}").step_scheduler.max_time == number
    for attempt in (
        lambda: load(f"{JOB}slurm: {{time: {number}}}"),
        lambda: load(JOB, f"slurm.time={number}"),
        lambda: load_config(KEYS | {"slurm": {"time": number}}),
    ):
        with pytest.raises(UserError, match=rf"slurm\.time: .* minutes are {number}m"):
            attempt()


def test_the_number_that_another_yaml_reader_makes_of_a_limit_is_seconds_and_says_so(load, caplog):
    configs = load_config(KEYS | {"slurm": {"time": 43200}}), load(f"{JOB}slurm: {{time: 43200}}")
    assert [config.slurm.time for config in configs] == ["12:00:00"] * 2
    assert caplog.text.count("43200 is read as seconds") == 2


@pytest.mark.parametrize("text", ["24:00", "1:00:00:00", "2-12", "1h30m", "4w", "-4h"])
def test_any_other_spelling_is_refused(load, text):
    with pytest.raises(UserError, match=f"cannot read '{text}' as a time limit"):
        load(f"{JOB}slurm:\n  time: {text}")
    with pytest.raises(UserError, match=f"cannot read '{text}' as a duration"):
        load(f"{JOB}step_scheduler:\n  max_time: '{text}'")


def test_a_limit_below_a_minute_is_refused(load):
    with pytest.raises(UserError, match="at least 1m"):
        load(JOB, "slurm.time=59s")
