import json

import numpy as np
import pytest

from meshtune import UserError, load_config
from meshtune.cli import main
from meshtune.components.config.method import KtoConfig
from meshtune.components.data.sample import Sample
from meshtune.components.methods.kto import Kto
from meshtune.recipes.verify import verify
from tests import reference
from tests.harness import Job, results
from tests.tiny_models import random_rows, rated_rows, save_tiny_model, write_rows
from tests.unit_tests.data.helpers import assistant, labelled, load, samples_of, user, write_jsonl
from tests.unit_tests.methods.helpers import (
    LORA,
    TEXT_PAIRS,
    assert_trl_agrees,
    kto_formula,
    kto_job,
    text_job,
    trl_arguments,
    with_method,
)


def test_the_reference_is_the_model_as_it_starts_and_mismatched_rows_are_cut_too(tmp_path):
    long_reply, long_prompt = (
        {"input_ids": list(range(22)), "labels": [-100] * n + list(range(n, 22))} for n in (2, 20)
    )
    rows = [long_reply | {"label": True}, long_prompt | {"label": False}, *rated_rows(5)]
    job = with_method(Job.create(tmp_path, rows=rows, batch_size=4), name="kto")
    expected = job.expected(method=kto_formula(job.model, max_length=24))
    reference.assert_same_training(job.trace("dataset.max_length=24"), expected)
    assert expected.losses[0] == pytest.approx(0.5)
    other = save_tiny_model("llama", tmp_path / "other", initializer_range=0.1)
    cut, whole = (job.expected(method=kto_formula(other, max_length=length)) for length in (24, None))
    assert cut.metrics[0]["kl"] != pytest.approx(whole.metrics[0]["kl"], rel=1e-2)
    held = f"validation_dataset.path={tmp_path}/rows.jsonl validation_dataset.max_length=99"
    reference.assert_same_training(job.trace(f"dataset.max_length=24 method.reference={other} {held}"), cut)
    job = with_method(Job.create(tmp_path, "gpt2", rows, batch_size=4, n_positions=24), name="kto")
    reference.assert_same_training(job.trace(), job.expected(method=kto_formula(job.model, max_length=24)))


def test_no_row_of_an_odd_batch_is_matched_with_itself():
    """As one once was in TRL (trl#1911)."""
    rows = [Sample(np.array([n, n, 10 + n]), np.array([-100, -100, 10 + n])) for n in range(3)]
    method = Kto(KtoConfig(), None, None, 10)
    assert [row.input_ids.tolist() for row in method.also_scored(rows)] == [[0, 0, 12], [1, 1, 10], [2, 2, 11]]
    assert method.also_scored(rows[:1]) == []


@pytest.mark.parametrize("case", ["", LORA])
def test_it_resumes_over_shuffled_epochs_and_validates_on_all_rows_at_once(tmp_path, case):
    job, held = kto_job(tmp_path), rated_rows(7, seed=1)
    other = save_tiny_model("llama", tmp_path / "other", initializer_range=0.1)
    keys = f"{case} validation_dataset.path={write_rows(tmp_path / 'held.jsonl', held)} dataset.shuffle=true"
    keys += " step_scheduler.num_epochs=2 step_scheduler.val_every_steps=2" + f" method.reference={other}" * (not case)
    job.run(f"{keys} output_dir={tmp_path}/straight")
    job.run(f"{keys} step_scheduler.max_steps=2")
    job.run(keys)
    assert results(job) == results(job, tmp_path / "straight")
    if not case:
        loss, metrics = kto_formula(other)(reference.load(job.output / "final"), held)
        expected = {f"val_{name}": value for name, value in metrics.items()} | {"val_loss": loss.item(), "step": 6}
        assert job.metrics("val_loss")[-1] == pytest.approx(expected, rel=1e-5, abs=1e-5) and metrics["kl"] > 0
    write_rows(tmp_path / "rows.jsonl", [row | {"label": not row["label"]} for row in job.rows])
    with pytest.raises(UserError, match="dataset: its rows"):
        job.run(f"{keys} step_scheduler.num_epochs=3")


def test_verify_plan_and_data(tmp_path, capsys):
    job = kto_job(tmp_path)
    other = save_tiny_model("llama", tmp_path / "other", initializer_range=0.1)
    for case in (f"method.reference={other}", LORA):
        assert verify(load_config(job.yaml, case.split()))
    assert main(["plan", "-c", str(job.yaml)]) == 0
    assert main(["data", "-c", str(job.yaml), "--dump", str(tmp_path / "dump.jsonl")]) == 0
    assert "rows.jsonl:2, undesirable" in capsys.readouterr().out
    assert list(map(json.loads, (tmp_path / "dump.jsonl").read_text().splitlines())) == job.rows


def test_trl_trains_the_same_model_if_its_micro_batch_is_the_whole_step(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    rows = [
        {"prompt": pair["prompt"], "completion": pair["chosen"], "label": n % 4 > 0}
        for n, pair in enumerate(TEXT_PAIRS)
    ]
    job, arguments = text_job(tmp_path, rows), {"undesirable_weight": 2}
    arguments = trl.KTOConfig(**trl_arguments(job, micro_batch=4), **arguments)
    # TRL shuffles the rows once, whatever its sampler. This order undoes that.
    order = np.argsort(list(datasets.Dataset.from_dict({"row": range(8)}).shuffle(seed=arguments.seed)["row"]))
    theirs = trl.KTOTrainer(
        str(job.model), args=arguments, train_dataset=datasets.Dataset.from_list(rows).select(order)
    )
    names = "kl", "rewards/chosen", "rewards/rejected", "rewards/margins", "logps/chosen"
    assert_trl_agrees(job, "method.name=kto method.undesirable_weight=2", theirs, names)
    assert any(line["kl"] > 0.1 for line in job.metrics())


@pytest.mark.parametrize(
    ("good", "keys", "warning"),
    [
        (5, "", None),
        (
            9,
            "",
            "out of balance. Set method.undesirable_weight to about 9.",
        ),
        (2, "", "Set method.desirable_weight to about 4."),
        (2, "method.desirable_weight=4", None),
        (10, "", "0 undesirable rows. KTO learns from the contrast"),
    ],
)
def test_labels_that_are_out_of_balance_are_a_warning(tmp_path, caplog, good, keys, warning):
    job = Job.create(tmp_path, rows=[row | {"label": n < good} for n, row in enumerate(random_rows(10))])
    job.trainer(f"method.name=kto {keys}")
    warnings = [entry.message for entry in caplog.records if entry.levelname == "WARNING"]
    assert [warning in message for message in warnings] == [True] if warning else not warnings


CHAT = [user("Hello"), assistant("one"), user("what?"), assistant("two")]


@pytest.mark.parametrize(
    ("row", "keys", "rating", "replies"),
    [
        ({"prompt": "Hello", "completion": "two", "label": False}, {}, 0, ["two"]),
        ({"prompt": CHAT[:1], "completion": CHAT[1:], "label": "1"}, {}, 1, ["one", "two"]),
        ({"messages": CHAT, "label": True}, {}, 1, ["two"]),
        ({"instruction": "Hello", "output": "two", "kto_tag": "False"}, {}, 0, ["two"]),
        (
            {"q": "Hello", "a": "two", "vote": "Thumbs up"},
            {"prompt": "{q}", "completion": "{a}", "label": "{vote}"},
            1,
            ["two"],
        ),
        ({"q": "Hello", "label": "yes", "thumbs_up": False}, {"prompt": "{q}", "completion": "{label}"}, 0, ["yes"]),
        ({"messages": CHAT, "label": False, "kto_tag": True}, {"label": "{kto_tag}"}, 1, ["two"]),
        ({"messages": CHAT, "label": "billing", "ok": 0}, {"label": "{ok}"}, 0, ["two"]),
    ],
)
def test_the_label_is_found_and_judges_what_follows_the_prompt(tmp_path, row, keys, rating, replies):
    (sample,) = samples_of(load(write_jsonl(tmp_path / "d.jsonl", [row]), rating="label", **keys).train)
    assert (sample.rating, labelled(sample)) == (rating, [f"{reply}<|im_end|>" for reply in replies])


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        ({"messages": CHAT}, {}, "Name the label with dataset.label"),
        (TEXT_PAIRS[0], {}, "set method.name: dpo"),
        ({"messages": CHAT, "label": 1, "kto_tag": 0}, {}, "both 'label' and 'kto_tag' could be"),
        ({"messages": CHAT, "label": 3}, {}, "d.jsonl:1: the label should be true or false"),
        ({"messages": CHAT, "label": None}, {}, "d.jsonl:1: the label should be true or false"),
        ({"text": "Fine.", "label": 1}, {}, "no format fits"),
        ({"messages": CHAT, "label": 1}, {"train_on": "all"}, "dataset.train_on leaves no prompt"),
        ({"messages": CHAT, "ok": 1}, {"label": "{okay}"}, "dataset.label names the column 'okay'"),
        ({"messages": CHAT, "ok": 1}, {"label": "{ok}", "rating": None}, "only method.name: kto reads it"),
        ({"messages": CHAT, "label": False}, {"rating": None}, "set method.name: kto"),
    ],
)
def test_rows_that_do_not_fit_name_the_way_out(tmp_path, row, keys, message):
    with pytest.raises(UserError, match=message):
        load(write_jsonl(tmp_path / "d.jsonl", [row]), **{"rating": "label"} | keys)
