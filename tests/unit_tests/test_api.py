"""`meshtune.train`, and what a program that calls meshtune finds afterwards."""

import copy
import csv
import datetime
import logging
import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import hydra
import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
import yaml
from huggingface_hub.utils import are_progress_bars_disabled
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

import meshtune
from meshtune import UserError, load_config
from meshtune.api import _load
from meshtune.components.errors import RunError
from tests.harness import results
from tests.ranks import run_on_ranks

MODEL = {"pretrained_model_name_or_path": "some/model"}
ROWS = [{"prompt": "é ${x}", "completion": "b"}, {"prompt": "c", "completion": "d"}]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def keys_of(job, **changes):
    return yaml.safe_load(job.yaml.read_text()) | changes


def test_a_dict_with_rows_trains_as_the_reference_and_its_saved_config_resumes_and_repeats_it(job):
    keys = keys_of(job, dataset={"path": job.rows, "shuffle": False}, validation_dataset=job.rows[:3])
    keys |= {"output_dir": job.output}
    before, seen = copy.deepcopy(keys), []
    first = meshtune.train(keys, ["step_scheduler.max_steps=2"], [seen.append])
    assert keys == before
    assert first.output_dir == job.output
    assert first.metrics == seen == job.metrics("step")

    saved, longer = job.output / "config.yaml", ["step_scheduler.max_steps=3"]
    with ThreadPoolExecutor(1) as thread:
        resumed = thread.submit(meshtune.train, saved, longer, [seen.append]).result()
    assert resumed.metrics == seen
    losses = [line["loss"] for line in resumed.metrics if "loss" in line]
    assert losses == pytest.approx(job.expected().losses, rel=1e-5)
    assert meshtune.train(load_config(saved), callbacks=[pytest.fail]).metrics == seen

    model = resumed.load_model()
    assert type(model) is transformers.LlamaForCausalLM
    torch.testing.assert_close(dict(model.named_parameters()), job.final_weights(), rtol=0, atol=0)
    again = meshtune.train(saved, ["output_dir=again"]).output_dir
    assert results(job, again)[1] == results(job)[1]


def test_a_lora_run_on_a_dataset_loads_with_its_adapter(job):
    rows = datasets.Dataset.from_list(job.rows[:8]).with_format("torch")
    result = meshtune.train(keys_of(job, dataset=rows), ["peft.dim=2"])
    assert result.metrics[0]["loss"] == pytest.approx(job.expected().losses[0], rel=1e-5)
    model, ids = result.load_model(dtype=torch.float64), torch.tensor([[1, 2, 3]])
    tuned = model(ids).logits
    with model.disable_adapter():
        base = model(ids).logits
    stock = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float64)
    assert torch.equal(base, stock(ids).logits) and not torch.equal(base, tuned)


def test_rows_are_told_from_sections_and_become_files_that_are_named_after_them(caplog):
    def load(dataset, *overrides, **keys):
        return _load({"model": MODEL, "dataset": dataset, **keys}, overrides)

    def contents(section):
        return list(map(yaml.safe_load, Path(section.path).read_text(encoding="utf-8").splitlines()))

    table = datasets.Dataset.from_list([{"a": {"x": 1}, "b": datetime.date(2020, 1, 2)}, {"a": {"y": 2}, "b": None}])
    mix = load([{"path": ROWS, "weight": 2}, {"path": "a.csv"}, table, {"_target_": "a.b", "size": 1}]).datasets
    assert (contents(mix[0]), mix[0].weight, mix[1].path, mix[3].arguments) == (ROWS, 2, "a.csv", {"size": 1})
    assert contents(mix[2]) == [{"a": {"x": 1}, "b": "2020-01-02"}, {"a": {"y": 2}, "b": None}]

    config = load(ROWS)
    assert Path(config.dataset.path).parent == Path(config.output_dir).absolute() / "rows"
    assert load(tuple(ROWS)) == config and load(ROWS, "overwrite=true").output_dir == config.output_dir
    assert len({config.output_dir, load(ROWS[::-1]).output_dir, load(ROWS, "seed=1").output_dir}) == 3
    assert load(ROWS, "dataset.path=a.csv").dataset.path == "a.csv"
    validation = load({"path": "a.csv", "encoding": "cp1250"}, validation_dataset=ROWS).validation_dataset
    assert (contents(validation), validation.encoding) == (ROWS, None)

    assert "WARNING" not in caplog.text
    assert contents(load([{"path": "a.csv", "limt": 1}]).dataset) == [{"path": "a.csv", "limt": 1}]
    assert "dataset is read as rows, and not as a mix, because a dataset has no key 'limt'" in caplog.text


def test_a_dict_is_loaded_as_a_file_is():
    keys = {"defaults": [{"model": "smollm2_135m"}], "dataset": {"path": Path("${seed}.csv")}, "seed": np.int64(3)}
    config = load_config(keys | {"optimizer": {"betas": (0.5, 0.6)}}, ["distributed=ddp", r"dataset.system=\${a}"])
    assert "SmolLM2" in config.model.pretrained_model_name_or_path
    assert (config.dataset.path, config.distributed.strategy, config.optimizer.betas) == ("3.csv", "ddp", [0.5, 0.6])
    assert load_config(config) == config
    assert load_config(config, ["seed=4"]) == config.model_copy(update={"seed": 4})
    assert load_config(OmegaConf.create({"model": MODEL, "dataset": [{"path": "a"}]})).datasets[0].path == "a"


@pytest.mark.parametrize(
    ("keys", "arguments", "message"),
    [
        ({"seeed": 1}, {}, "Did you mean 'seed'?"),
        ({"optimizer": {"_target_": torch.optim.SGD}}, {}, "optimizer._target_: should be text"),
        ({"dataset": []}, {}, "dataset has no rows"),
        ({"dataset": [*ROWS, "text"]}, {}, "dataset: row 3 should be a dict"),
        ({"validation_dataset": [{"path": [{"a": b"1"}]}]}, {}, "validation_dataset.0: row 1 cannot be used"),
        ({"dataset": iter(ROWS)}, {}, "Use list"),
        ({"dataset": datasets.DatasetDict()}, {}, "one of its splits"),
        ({"dataset": [{"input_ids": [1, 2]}, {"input_ids": [1, -5]}]}, {}, r"dataset-\w+\.jsonl:2"),
        ({"output_dir": "job.yaml/run", "dataset": ROWS}, {}, "job.yaml/run"),
        ({}, {"overrides": "seed=1"}, "overrides should be a list"),
        ({}, {"overrides": {"seed": 1}}, "overrides should be a list"),
        ({}, {"callbacks": print}, "callbacks should be a list"),
    ],
)
def test_a_mistake_is_a_user_error(job, keys, arguments, message):
    with pytest.raises(UserError, match=message):
        meshtune.train(keys_of(job, **keys), **arguments)


def goes_on(thread):
    """transformers' loader tells its threads to end, but does not wait for them."""
    if thread is not threading.current_thread():
        thread.join(2)
    return thread.is_alive()


def process_state():
    logger = logging.getLogger("meshtune")
    return {
        "generators": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
        "path": list(sys.path),
        "environment": {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"},
        "transformers": (transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()),
        "hub": are_progress_bars_disabled(),
        "logging": (logger.level, list(logger.handlers), list(logging.root.handlers)),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "threads": [thread for thread in threading.enumerate() if not thread.daemon and goes_on(thread)],
        "hydra": (GlobalHydra.instance().hydra, ConfigStore.instance(), ConfigStore.instance().list("")),
        "resolvers": OmegaConf.has_resolver("meshtune"),
        "process group": dist.is_initialized(),
        "csv": csv.field_size_limit(),
    }


@pytest.fixture
def fresh_settings(monkeypatch):
    """Whatever earlier tests, which called components directly, have left."""
    monkeypatch.setattr(logging.getLogger("meshtune"), "handlers", [])
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    monkeypatch.delenv("LRU_CACHE_CAPACITY", raising=False)
    transformers.logging.enable_progress_bar()
    csv.field_size_limit(131072)
    yield
    for name in ("own_optimizer", "own_neighbour"):
        sys.modules.pop(name, None)


def test_the_process_is_left_as_it_was_found(job, fresh_settings):
    Path("own_neighbour.py").write_text("from torch.optim import SGD")
    Path("own_optimizer.py").write_text(
        "def make(params, lr):\n"
        "    import numpy, own_neighbour, random, torch\n"
        "    random.random(), numpy.random.rand(700), torch.rand(1)\n"
        "    return own_neighbour.SGD(params, lr)"
    )
    Path("rows.csv").write_text('input_ids\n"[1, 2, 3]"\n')
    keys = keys_of(job, optimizer={"_target_": "own_optimizer.make"}, dataset={"path": "rows.csv"}, precision="bf16")
    overrides, inside = ["distributed=megatron_fsdp", "model.overrides.attention_dropout=0.1"], []

    def fail(_):
        inside.append(process_state())
        raise missing

    with hydra.initialize(version_base=None):  # The caller is a Hydra app.
        before, missing = process_state(), FileNotFoundError(2, "No such file", "the callback's own")
        with pytest.raises(FileNotFoundError) as error:
            meshtune.train(keys, overrides, [fail])
        assert error.value is missing
        assert process_state() == before
        assert "A callback raised FileNotFoundError" in (job.output / "report.html").read_text()

        recipe = meshtune.FinetuneRecipe(load_config(keys, overrides), [lambda _: inside.append(process_state())])
        recipe.setup()
        assert process_state() == before | {"process group": True}
        recipe.run_train_validation_loop()
        assert process_state() == before

        with pytest.raises(UserError, match="belongs to a different run"):
            meshtune.train(keys, [*overrides, "seed=1"])
        assert process_state() == before
    for state in inside:
        assert state["process group"] and "LRU_CACHE_CAPACITY" in state["environment"]


def test_ctrl_c_saves_and_then_interrupts_the_caller(job, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores the signal.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with pytest.raises(KeyboardInterrupt):
        meshtune.train(job.yaml, callbacks=[lambda line: line["step"] == 1 and signal.raise_signal(signal.SIGINT)])
    assert job.checkpoint_names() == ["step_2"]


def fail_then_train_then_disagree(job):
    rank, seen = int(os.environ["RANK"]), []
    keys = keys_of(job, dataset={"path": job.rows, "shuffle": False})
    with pytest.raises(RunError if rank else ZeroDivisionError):
        meshtune.train(keys, callbacks=[lambda _: 1 / 0])
    metrics = meshtune.train(keys, callbacks=[seen.append]).metrics
    with pytest.raises(UserError, match=r"The ranks differ in dataset\.path\."):
        meshtune.train(keys_of(job, dataset=job.rows[rank:], output_dir=job.folder / "other"))
    return metrics, seen


def test_every_rank_calls_it_and_gets_the_result(job):
    (metrics, seen), other = run_on_ranks(2, fail_then_train_then_disagree, job, timeout=60)
    assert [line["loss"] for line in metrics] == pytest.approx(job.expected().losses, rel=1e-5)
    assert (seen, other) == (metrics, (metrics, []))
