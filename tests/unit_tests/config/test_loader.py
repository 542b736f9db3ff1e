import subprocess
import sys

import pytest
import yaml
from pydantic import ValidationError

from meshtune import UserError, load_config
from meshtune.components.config.composing import SHIPPED
from meshtune.components.config.loader import from_yaml, to_yaml

MINIMAL = "model: {pretrained_model_name_or_path: some/model}\ndataset: {path: train.csv}\n"


@pytest.fixture
def load(tmp_path):
    def load(*overrides, text=MINIMAL, name="job.yaml", encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding=encoding)
        return load_config(tmp_path / name, overrides)

    return load


def test_only_model_and_dataset_are_required(load):
    config = load()
    assert (config.output_dir, config.step_scheduler.num_epochs, config.optimizer.lr) == ("runs/job", 1, 2e-5)
    with pytest.raises(ValidationError):
        config.seed = 1


@pytest.mark.parametrize("words", [["--optimizer.lr", "1e-5"], ["--optimizer.lr=1e-5"], ["optimizer.lr=1e-5"]])
def test_each_override_spelling_sets_a_key_that_the_file_lacks(load, words):
    assert load(*words).optimizer.lr == 1e-5


def test_a_plans_pattern_may_have_dots(load):
    plan = load("distributed.tp_plan.layers.*.self_attn.[qkv]_proj=colwise").distributed.tp_plan
    assert plan == {"layers.*.self_attn.[qkv]_proj": "colwise"}


def test_exponents_are_floats_in_the_optimizers_own_arguments_too(load):
    arguments = load(
        "optimizer.betas=[0.9,95e-2]", text=MINIMAL + "optimizer: {lr: 1e-5, eps: 1e-8}"
    ).optimizer.arguments
    assert arguments == {"lr": 1e-5, "eps": 1e-8, "betas": [0.9, 0.95]}


@pytest.mark.parametrize("text", ["{text}", "Q: {a}, {b}", "007", "no", "a=b # c", "[x]", '"{a}" or "{b}"'])
def test_text_overrides_stay_as_typed(load, text):
    assert load("--dataset.system", text).dataset.system == text


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimiser.lr=1", "optimiser: unknown key. Did you mean 'optimizer'?"),
        ("dataset.max_lenght=9", "Did you mean 'dataset.max_length'?"),
        ("validation_dataset.pth=x", "Did you mean 'validation_dataset.path'?"),
        ("distributed.pipeline.schedule=gpipe", "Did you mean 'distributed.pipeline.pp_schedule'?"),
        ("lr=1e-4", "Did you mean 'optimizer.lr'?"),
        ("dataset.max_steps=3", "Did you mean 'step_scheduler.max_steps'?"),
        (
            "optimizer.wieght_decay=0",
            "optimizer.wieght_decay: torch.optim.AdamW has no such argument. Did you mean 'we",
        ),
        ("optimizer._target_=torch.optim.AdamX", "Did you mean 'torch.optim.Adam"),
        ("optimizer._target_=os.getcwd", "not a torch.optim.Optimizer"),
        ("step_scheduler.global_batch_size=0", "global_batch_size: should be greater than 0, but got 0"),
        ("step_scheduler.local_batch_size=big", "integer, or 'auto'"),
        ("step_scheduler.max_time=soon", "Use seconds, 90m"),
        ("distributed.dp_size=yes", "not a switch"),
        ("precision=fp16", "'auto', 'fp32' or 'bf16'"),
        ("optimizer.lr=.nan", "finite"),
        ("lr_scheduler.min_lr=1", "above optimizer.lr"),
        ("step_scheduler=3", "should be a section"),
        ("model.config=gpt2", "keep one"),
        ("dataset.system=${price}", "For a literal"),
        ("distributed=dpp", "Did you mean 'ddp'?"),
        ("--seed", "needs a value"),
        ("seed", "key=value"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(load, override, message):
    with pytest.raises(UserError) as error:
        load(override)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL + "step_scheduler: {max_step: 3}", "Did you mean 'step_scheduler.max_steps'?"),
        (MINIMAL + "seed: 1\nseed: 2", "duplicate key"),
        (MINIMAL + "seed: [", "line 3"),
        (MINIMAL.replace("train.csv", "x, prompt: {text}"), "in quotes"),
        (MINIMAL.replace("{path: train.csv}", "[{path: a}, {path: b, limt: 1}]"), "Did you mean 'dataset.1.limit'?"),
        ("model: {config: {model_type: llama, hiden_size: 8}}\ndataset: {path: a}", "Did you mean 'hidden_size'?"),
        ("model: {config: {model_type: lama}}\ndataset: {path: a}", "Did you mean 'llama'?"),
        ("", "model: this key is required"),
        ("- a", "not a list"),
    ],
)
def test_a_mistake_in_the_file_is_refused_with_its_fix(load, text, message):
    with pytest.raises(UserError) as error:
        load(text=text)
    assert message in str(error.value)


def test_groups_come_from_beside_the_file_and_from_the_package(load, tmp_path):
    (tmp_path / "dataset").mkdir()
    (tmp_path / "dataset" / "mine.yaml").write_text("path: mine.csv\nlimit: 5")
    text = "defaults: [{model: smollm2_135m}, {dataset: mine}]\ndataset: {limit: 7}\noutput_dir: runs/${seed}"
    config = load("distributed=ddp", "seed=3", text=text, name="job.yml")
    assert "SmolLM2" in config.model.pretrained_model_name_or_path
    assert (config.dataset.path, config.dataset.limit) == ("mine.csv", 7)
    assert (config.distributed.strategy, config.output_dir) == ("ddp", "runs/3")


def test_a_reference_sees_a_default_that_follows_from_no_other_key(load):
    name = r"output_dir=${seed}_${optimizer.lr}_${precision}_${dataset.shuffle}_${dataset.limit}_\${seed}"
    assert load(name, "dataset.limit=3").output_dir == "42_2e-05_auto_True_3_${seed}"
    assert load("output_dir=${seed}", "seed=0").output_dir == "0"
    packing = "packed_sequence.packed_sequence_size=${dataset.max_length}"
    assert load(packing).packed_sequence.packed_sequence_size == 2048
    assert load("checkpoint.keep_last=null", "dataset.limit=${checkpoint.keep_last}").dataset.limit is None
    for key in ("step_scheduler.num_epochs", "method.beta", "validation_dataset.max_length", "dataset.0.max_length"):
        with pytest.raises(UserError, match="not found"):
            load(f"output_dir=${{{key}}}")
    with pytest.raises(UserError, match="not found"):
        load("dataset.limit=${.seed}")
    with pytest.raises(UserError):
        load(packing, "dataset=[{path: a, max_length: 9}]")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_load(load, encoding):
    assert load(text=MINIMAL.replace("train.csv", "café.csv"), encoding=encoding).dataset.path == "café.csv"


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*/*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_group_resolves(path):
    assert load_config("smollm2_cpu", [f"{path.parent.name}={path.stem}", "dataset.path=x.csv"]).dataset.path == "x.csv"


def test_the_resolved_yaml_loads_to_the_same_config(load):
    config = load(r"dataset.system=1e-5 costs \${price}", "dataset.prompt=1e3", "step_scheduler.max_time=90m")
    assert (config.dataset.system, config.step_scheduler.max_time) == ("1e-5 costs ${price}", 5400)
    assert load(text=to_yaml(config)) == config
    assert "overwrite" not in yaml.safe_load(to_yaml(load("overwrite=true")))


def test_a_saved_config_is_read_back_as_it_was_and_looks_nothing_up(load, tmp_path):
    config = load(r"dataset.system=\${a} \\\${b} \\\\\${c} \ 1e3", "dataset.prompt=1.10")
    (tmp_path / "saved.yaml").write_text(to_yaml(config) + "note: ${oc.env:HOME}\n")
    assert from_yaml(tmp_path / "saved.yaml") == config.model_dump(mode="json") | {"note": "${oc.env:HOME}"}


@pytest.mark.parametrize(("steps", "epochs", "total"), [("null", "null", 4), (10, "null", 10), (10, 2, 8), (3, 2, 3)])
def test_epochs_repeat_to_max_steps_unless_they_are_set(load, steps, epochs, total):
    config = load(f"step_scheduler.max_steps={steps}", f"step_scheduler.num_epochs={epochs}")
    assert config.step_scheduler.total_steps(steps_per_epoch=4) == total


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("distributed.dp_size=4", "Set it to 6"),
        ("distributed.dp_replicate_size=4", "one of: 1, 2, 3, 6"),
        ("distributed.tp_size=4", "one of: 1, 2, 3, 6"),
    ],
)
def test_axes_that_do_not_divide_the_world_name_sizes_that_do(load, override, message):
    with pytest.raises(UserError, match=message):
        load(override).distributed.resolve_dp_size(6)


def test_loading_a_config_does_not_import_torch():
    script = (
        "import sys, meshtune; meshtune.load_config('smollm2_cpu', ['dataset.path=x']); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
