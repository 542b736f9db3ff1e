import json
import math
from functools import partial

import numpy as np
import peft
import pytest
import torch

from meshtune import UserError, load_config
from meshtune.components.config.method import DpoConfig
from meshtune.components.data.sample import Sample
from meshtune.components.engine.engine import Engine
from meshtune.components.methods.dpo import Dpo
from meshtune.recipes.estimator import Estimator
from meshtune.recipes.verify import verify
from tests import reference
from tests.harness import Job, record, results
from tests.ranks import run_on_ranks
from tests.tiny_models import random_pairs, save_tiny_model, write_rows
from tests.unit_tests.methods.helpers import (
    AC,
    CP,
    INTERLEAVED,
    LORA,
    MEGATRON,
    PP,
    SP,
    TEXT_PAIRS,
    TP,
    assert_trl_agrees,
    overrides,
    text_job,
    trl_arguments,
)

# All pairs whole, two to a micro-batch; nearly all split; and some of each.
WHOLE, SPLIT, MIXED = (f"step_scheduler.{key}" for key in ("local_batch_size=2", "token_budget=2", "token_budget=14"))


def dpo_job(folder, model="llama", **changes):
    """Three steps, the last of them with one pair."""
    job = Job.create(folder, model, random_pairs(11), batch_size=5, **changes)
    job.yaml.write_text(job.yaml.read_text() + "method: {name: dpo}\n")
    return job


def formula(frozen, **settings):
    return partial(reference.dpo_loss, frozen=reference.load(frozen), **settings)


def assert_same(found, expected, case=""):
    """At step 1 every margin is zero but for rounding, which then decides the accuracy."""
    found.metrics[0]["rewards/accuracies"] = expected.metrics[0]["rewards/accuracies"]
    reference.assert_same_training(found, expected, case)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"beta": 0.5, "label_smoothing": 0.2, "sft_weight": 0.3},
        {"loss": "robust", "beta": 0.5, "label_smoothing": 0.2},
        {"loss": "hinge", "beta": 0.5},
        {"loss": "ipo", "beta": 0.5},
    ],
    ids=overrides,
)
def test_each_loss_is_its_formula_in_one_pass_and_in_two(tmp_path, settings):
    job = dpo_job(tmp_path)
    expected = job.expected(method=formula(job.model, **settings))
    for case in (WHOLE, SPLIT, MIXED):
        assert_same(job.trace(f"{case} {overrides(settings)}"), expected, case)


@pytest.mark.parametrize(("loss", "expected"), [("hinge", (0, 1001)), ("sigmoid", (0, 1000))])
def test_a_huge_margin_either_way_has_a_finite_loss_and_slope(loss, expected):
    pair = [Sample(np.array([1, token]), np.array([-100, token])) for token in (2, 3)]
    batch = Dpo(DpoConfig(loss=loss, beta=1), lambda _: [torch.zeros(1)] * 2, None, 2)(pair)
    for worse, value in zip((1, 0), expected, strict=True):
        scores = [torch.tensor([-1000.0 * (index == worse)], requires_grad=True) for index in range(2)]
        (found := batch.loss(pair, scores)["loss"]).backward()
        assert (found.item(), scores[0].grad.item()) == (value, -bool(value))


def test_only_the_pairs_that_are_split_take_a_second_pass(tmp_path, monkeypatch):
    job, scored, score = dpo_job(tmp_path), [], Engine.score
    trainers = [job.trainer(case) for case in (WHOLE, MIXED, SPLIT)]
    monkeypatch.setattr(Engine, "score", lambda *args, **keys: scored.append(len(args[1])) or score(*args, **keys))
    for trainer in trainers:
        assert trainer.compute_gradients(1).loss == pytest.approx(math.log(2), abs=1e-6)
    assert len(scored) == 2 and 0 < scored[0] < scored[1] <= 10


@pytest.mark.parametrize(
    ("world_size", "layouts"),
    [
        (2, ["", MEGATRON, TP, CP, PP]),
        (4, [f"{CP} {PP} {INTERLEAVED}", f"{TP} {SP} {AC} {MEGATRON}"]),
    ],
    ids=["two", "four"],
)
def test_no_layout_matters_with_pairs_whole_or_split(tmp_path, world_size, layouts):
    job, settings = dpo_job(tmp_path), {"beta": 0.5, "sft_weight": 0.3}
    splits = (WHOLE, SPLIT) if world_size == 2 else ("step_scheduler.token_budget=8",)
    cases = [f"{layout} {split} {overrides(settings)}" for layout in layouts for split in splits]
    expected = job.expected(method=formula(job.model, **settings))
    for case, found in zip(cases, run_on_ranks(world_size, job.traces, cases)[0], strict=True):
        assert_same(found, expected, case)


@pytest.mark.parametrize(
    ("model", "changes"),
    [("qwen3_next", {}), ("gemma2", {}), ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 1.0})],
)
def test_the_plain_path_a_soft_cap_and_a_balance_loss(tmp_path, model, changes):
    job = dpo_job(tmp_path, model, **changes)
    assert_same(job.trace(MIXED), job.expected(method=formula(job.model)))


def from_a_trained_adapter(job, cases):
    traces = []
    for case in cases:
        trainer = job.trainer(f"{LORA} {case}")
        generator, shapes = torch.Generator().manual_seed(0), trainer.engine.sharder.shapes
        trained = [name for name in shapes if "lora_B" in name]
        trainer.engine.sharder.load((name, 0.1 * torch.randn(shapes[name], generator=generator)) for name in trained)
        trainer.reference._scores.clear()
        trainer.load_reference()
        traces.append(record(trainer))
    return traces


def test_under_lora_the_reference_is_the_model_as_it_starts_adapter_included(tmp_path):
    """TRL once took the base model instead (trl#4723). Modules that are trained in full must not move it either."""
    job, cases = dpo_job(tmp_path), [WHOLE, f"{TP} {MIXED}", f"{MEGATRON} {MIXED}", f"{PP} {WHOLE}"]
    traces = run_on_ranks(2, from_a_trained_adapter, job, cases)[0]

    def start():
        settings = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear")
        model = peft.get_peft_model(reference.load(job.model), settings).get_base_model()
        for name, value in traces[0].initial.items():
            model.get_parameter(name).requires_grad_().data = value.clone()
        return model

    expected = reference.train(start(), job.batches, method=partial(reference.dpo_loss, frozen=start()))
    for case, found in zip(cases, traces, strict=True):
        assert found.losses[0] == pytest.approx(math.log(2), abs=1e-6)
        assert_same(found, expected, case)


def test_a_named_reference_may_be_of_another_family(tmp_path):
    job, other = dpo_job(tmp_path), save_tiny_model("gemma2", tmp_path / "other")
    cases = [f"method.reference={other} {layout}" for layout in (MEGATRON, f"{TP} {MIXED}", PP)]
    job.check(2, cases, method=formula(other))
    config = load_config(job.yaml, [f"method.reference={other}"])
    assert verify(config, steps=2)
    assert Estimator(config, "cpu").reference_size == reference.load(other).num_parameters()

    small = save_tiny_model("llama", tmp_path / "small", vocab_size=100)
    too_small, missing = job.refusals([f"method.reference={small}", f"method.reference={tmp_path}/none"])
    assert too_small.startswith("method.reference: its vocabulary") and missing.startswith("method.reference: ")


def test_dropout_is_off_and_that_is_a_warning(tmp_path, caplog):
    job = dpo_job(tmp_path, attention_dropout=0.5)
    plain = reference.load(job.model).eval()
    expected = reference.train(
        reference.load(job.model).eval(), job.batches, method=partial(reference.dpo_loss, frozen=plain)
    )
    assert_same(job.trace(), expected)
    assert any(
        e.levelname == "WARNING" and "Dropout is off (attention_dropout=0.5)" in e.message for e in caplog.records
    )


@pytest.mark.parametrize("case", ["", LORA])
def test_a_resumed_run_has_the_same_reference(tmp_path, caplog, case):
    job = dpo_job(tmp_path)
    case += (
        f" validation_dataset.path={write_rows(tmp_path / 'held.jsonl', random_pairs(3, seed=1))} dataset.shuffle=true"
    )
    case += " step_scheduler.num_epochs=2 step_scheduler.val_every_steps=1"
    job.run(f"{case} output_dir={tmp_path}/straight")
    job.run(f"{case} step_scheduler.max_steps=1")
    job.run(f"{case} step_scheduler.max_steps=4")  # It needs scores that the first did not.
    caplog.clear()
    job.run(case)
    assert "Scoring" not in caplog.text
    assert results(job) == results(job, tmp_path / "straight")
    for change in ("method.name=sft", f"method.reference={save_tiny_model('qwen2', tmp_path / 'other')}"):
        with pytest.raises(UserError, match="method"):
            job.run(f"{case} step_scheduler.num_epochs=3 {change}")


def test_what_would_spoil_a_run_is_refused_with_the_way_out(tmp_path):
    job = dpo_job(tmp_path)
    best = "checkpoint.keep_best=true dataset.validation_share=0.2"
    job.run(f"{best} step_scheduler.max_steps=1")
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/adapter_config.json").write_text("{}")
    for keys, message in {
        f"{best} method.beta=0.5": "keep_best cannot compare",
        f"method.reference={job.output}/final overwrite=true": "this run would replace",
        f"method.reference={job.output} overwrite=true": "this run would replace",
        f"method.reference={tmp_path}/adapter": "method.reference: .* not an adapter's config",
        f"{best} method.name=simpo": "name its final/",
        "dataset.train_on=last_reply": "train_on is last_reply",
    }.items():
        with pytest.raises(UserError, match=message):
            job.run(keys)


def test_the_short_form_takes_overrides(tmp_path):
    config = load_config(dpo_job(tmp_path).yaml, ["method=simpo", "method.beta=3"])
    assert (config.method.name, config.method.beta) == ("simpo", 3)


def test_validation_is_that_of_all_its_pairs_at_once(tmp_path):
    job, held = dpo_job(tmp_path), random_pairs(7, seed=1)
    job.run(f"validation_dataset.path={write_rows(tmp_path / 'held.jsonl', held)} method.sft_weight=0.5")
    loss, metrics = formula(job.model, sft_weight=0.5)(reference.load(job.output / "final"), held)
    expected = {f"val_{name}": value for name, value in metrics.items()} | {"val_loss": loss.item(), "step": 3}
    assert job.metrics("val_loss") == [pytest.approx(expected, rel=1e-5, abs=1e-5)]
    assert all(metrics.keys() < line.keys() for line in job.metrics())
    assert "rewards/margins" in (job.output / "report.html").read_text()


def test_verify_passes_it_and_sees_a_wrong_reference(tmp_path, monkeypatch):
    job = dpo_job(tmp_path)
    for case in (MIXED, LORA, "precision=bf16"):
        assert verify(load_config(job.yaml, case.split()), steps=2)
    score = Engine.score
    monkeypatch.setattr(Engine, "score", lambda *args, **keys: [1.1 * scores for scores in score(*args, **keys)])
    assert not verify(load_config(job.yaml), steps=1)


def test_in_bf16_the_first_loss_is_ln_2_too(tmp_path):
    assert dpo_job(tmp_path).trainer("precision=bf16").compute_gradients(1).loss == pytest.approx(
        math.log(2), abs=1e-12
    )


@pytest.mark.parametrize("settings", [{}, {"loss": "ipo"}, {"loss": "robust", "label_smoothing": 0.1}], ids=overrides)
def test_trl_trains_the_same_model(tmp_path, settings):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    job = text_job(tmp_path, TEXT_PAIRS)
    own = {"loss_type": [settings.get("loss", "sigmoid")], "label_smoothing": settings.get("label_smoothing", 0.0)}
    arguments = trl.DPOConfig(**trl_arguments(job), **own)
    theirs = trl.DPOTrainer(str(job.model), args=arguments, train_dataset=datasets.Dataset.from_list(TEXT_PAIRS))
    names = "rewards/chosen", "rewards/margins", "logps/chosen", "logps/rejected"
    assert_trl_agrees(job, f"method.name=dpo {overrides(settings)}", theirs, names)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("method.name=dop", "Did you mean 'dpo'"),
        ("method.beat=1", "Did you mean 'method.beta'"),
        ("method.beta=0", "method.beta: should be greater than 0"),
        ("method.loss=kto", "method.loss: should be 'sigmoid'"),
        ("method.name=sft method.beta=1", "set method.name to dpo"),
        ("method.loss=ipo method.label_smoothing=0.1", "ipo has no label_smoothing"),
        ("method=[dpo]", "method: should be a section"),
        ("packed_sequence.packed_sequence_size=64", "packed_sequence does not take pairs"),
    ],
)
def test_a_mistake_names_its_key(tmp_path, keys, message):
    (tmp_path / "c.yaml").write_text(
        json.dumps({"model": {"config": "m"}, "dataset": {"path": "d"}, "method": {"name": "dpo"}})
    )
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "c.yaml", keys.split())
