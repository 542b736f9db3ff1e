"""Text keeps its spelling, however YAML would read it, and by whichever way it reaches its key."""

import pytest

from meshtune import UserError, load_config
from meshtune.components.config.loader import to_yaml
from meshtune.components.launch.sweep_syntax import expand

SPELLINGS = ["1.10", "1:30", "007", "0x1F", "1_000", "+5", "1e3", "1.0", ".5", ".inf", "2024-01-02", "42", "9" * 30]
MODEL = "model: {pretrained_model_name_or_path: some/model}\n"
AUTOMODEL = "recipe: TrainFinetuneRecipeForNextTokenPrediction\n"


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "job.yaml").write_text(MODEL + text)
        return load_config(tmp_path / "job.yaml", overrides)

    return load


@pytest.mark.parametrize("text", SPELLINGS)
def test_text_in_the_file_stays_as_typed(load, tmp_path, text):
    config = load(
        f"dataset:\n- {{path: a, system: &it {text}, prompt: *it, completion: 'v${{dataset.0.system}}'}}\n"
        f"wandb: {{tags: [{text}]}}\nmlflow: {{tags: {{a.b: {text}}}}}\nslurm: {{env_vars: {{ARCH: {text}}}}}"
    )
    (data,) = config.datasets
    assert (data.system, data.prompt, data.completion) == (text, text, f"v{text}")
    assert (config.wandb.tags, config.mlflow.tags) == ((text,), {"a.b": text})
    assert str(config.slurm.env_vars["ARCH"]) == text
    (tmp_path / "saved.yaml").write_text(to_yaml(config))
    assert load_config(tmp_path / "saved.yaml") == config


@pytest.mark.parametrize("text", SPELLINGS[:4])
def test_text_stays_as_typed_through_defaults_overrides_sweeps_and_the_automodel_dialect(load, tmp_path, text):
    (tmp_path / "part").mkdir()
    (tmp_path / "part/1.10.yaml").write_text(f"# @package dataset\npath: a\nsystem: {text}\nvalidation_share: 0.10")
    config = load("defaults: [{part: 1.10}]", f"wandb.tags=[{text}]", f"validation_dataset={{path: a, name: {text}}}")
    assert (config.dataset.system, config.dataset.validation_share) == (text, 0.1)
    assert (config.wandb.tags, config.validation_dataset.name) == ((text,), text)

    for sweep in (f"{text},1.1,'a,b'", f"choice({text}, 1.1, 'a,b')"):
        assert [point.swept["dataset.name"] for point in expand([f"dataset.name={sweep}"])] == [text, "1.1", "a,b"]

    squad = f"{{_target_: nemo_automodel.make_squad_dataset, dataset_name: {text}, split: {text}}}"
    config = load(f"{AUTOMODEL}dataset: {squad}\nvalidation_dataset_b: {squad}\ncheckpoint: {{checkpoint_dir: {text}}}")
    texts = [(data.path, data.split) for data in (*config.datasets, *config.validation_datasets)]
    assert (texts, config.output_dir) == ([(text, text)] * 2, text)


def test_other_keys_still_take_yamls_reading(load):
    config = load(
        "dataset: {_target_: a.b, rate: 1.10, flag: off, shuffle: no, limit: 1_000}\noutput_dir: runs/${optimizer.lr}\n"
        "optimizer: {lr: 1e-5}\nstep_scheduler: {max_time: 1:30:00}\nslurm: {time: 90:00}"
    )
    assert config.dataset.arguments == {"rate": 1.1, "flag": False}
    assert (config.dataset.shuffle, config.dataset.limit, config.output_dir) == (False, 1000, "runs/1e-05")
    assert (config.step_scheduler.max_time, config.slurm.time) == (5400, "01:30:00")


def test_a_word_that_yaml_reads_as_a_switch_is_kept_or_has_to_be_quoted(load):
    config = load("dataset: {path: a}\nslurm: {env_vars: {ON: off}, sbatch_options: {exclusive: yes}}")
    assert (config.slurm.env_vars, config.slurm.sbatch_options) == ({"ON": "off"}, {"exclusive": True})
    with pytest.raises(UserError, match="quote it"):
        load("dataset: {path: a, completion: No}")
