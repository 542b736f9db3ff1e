"""How the metrics of a method other than SFT are shown."""

import json
import logging
from dataclasses import replace
from pathlib import Path

import yaml

from meshtune import load_config, train
from meshtune.components.checkpoint.manifest import Manifest
from meshtune.components.checkpoint.model_card import write_model_card
from meshtune.components.launch.sweep_syntax import Point
from meshtune.components.loggers.console import ConsoleLogger
from meshtune.components.report.chart import number
from meshtune.recipes import sweep
from meshtune.recipes.report import compare_runs
from tests.unit_tests.report.pages import Page, write_run

RELEASED = Path(__file__).parents[1] / "checkpoint/format_1/run/checkpoints/step_2"
ODD = "[/b]<i>\x1b"
ENGINE = {"grad_norm": 1.0, "lr": 1e-5, "tokens_per_second": 9.0, "num_tokens": 9}


def dpo_lines(accuracy=0.75):
    own = {"rewards/chosen": 0.5, "rewards/margins": 1.5, "rewards/accuracies": 0.5, "logps/chosen": -30.0}
    validation = {f"val_{key}": value for key, value in (own | {"loss": 0.4, "rewards/accuracies": accuracy}).items()}
    return [*({"step": step, "loss": 0.6, **own, **ENGINE} for step in (1, 2)), {"step": 2, **validation}]


def as_bytes(lines):
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def run_with(folder, lines, **method):
    (write_run(folder, [], method=method) / "metrics.jsonl").write_bytes(as_bytes(lines))
    return folder


def test_the_console_has_accuracy_and_margin_or_the_first_of_a_users_metrics(caplog):
    console = ConsoleLogger(0, 3)
    for line in (*dpo_lines()[1:], {"step": 3, "loss": 1, ODD: 2, "b": 3, "c": 4, "d": 5, **ENGINE}):
        console.log(line)
    console.close()
    step, validation, own = (record.getMessage() for record in caplog.records if record.levelno == logging.INFO)
    assert step.startswith("step 2/3  loss 0.6000  accuracy 0.500  margin 1.500  grad_norm")
    assert validation == "step 2/3  val_loss 0.4000  val_accuracy 0.750  val_margin 1.500"
    assert own.startswith(r"step 3/3  loss 1.0000  [/b]<i>\x1b 2.000  b 3.000  c 4.000  grad_norm")


def test_each_metric_has_one_chart_with_its_validation_points(tmp_path):
    lines = [*dpo_lines(), {"step": 2, ODD: 1, f"val_{ODD}": 2, "val_alone": 3}]
    compare_runs([run_with(tmp_path / "run", lines, name="dpo", beta=0.3)], None)
    report = Page(tmp_path / "run/report.html")
    assert report.texts(".//figcaption/h2")[:9] == [
        *("Loss", "Validation loss", "Pair accuracy", "Reward margin", "Chosen reward"),
        *("Chosen log-probability", ODD, "val_alone", "Gradient norm"),
    ]
    assert report.curves("rewards/accuracies") == [[[1, 1, "0.5"], [2, 2, "0.5"]], [[2, 2, "0.75"]]]
    assert dict(report.table("@id='setup'"))["Method"] == "DPO: beta 0.3, loss sigmoid"
    assert "Last validation accuracy0.75" in report.texts(".//dl/div")


def test_a_dpo_run_reports_its_own_metrics_and_both_sides_of_a_pair(job):
    sides = {"chosen": [5, 6, 7], "rejected": [5, 8]}
    rows = [{side: {"input_ids": ids, "labels": [-100, *ids[1:]]} for side, ids in sides.items()}]
    keys = yaml.safe_load(job.yaml.read_text()) | {"method": "dpo", "dataset": rows, "validation_dataset": rows}
    validation = train(keys).metrics[-1]
    report = Page(job.output / "report.html")
    assert report.texts(".//mark") == ["[6, 7]", "[8]"]
    assert report.curves("rewards/margins")[1] == [[1, 1, number(validation["val_rewards/margins"])]]
    assert "(DPO)" in (job.output / "final/README.md").read_text()


def test_losses_are_compared_only_within_a_method(tmp_path):
    runs = [run_with(tmp_path / name, dpo_lines(), name="dpo") for name in "ab"]
    compare_runs([*runs, write_run(tmp_path / "sft", [2.0, 1.0])], tmp_path / "all.html")
    report = Page(tmp_path / "all.html")
    assert report.table("@id='agreement'")[1:] == [["b", *["identical"] * 3, "2"], ["sft", *[""] * 4]]
    assert (len(report.curves("loss_difference")), len(report.curves("rewards/margins"))) == (1, 4)
    assert report.texts(".//*[@id='methods']")
    assert [row[2].partition(":")[0] for row in report.table("@id='setup'")] == ["Method", "DPO", "DPO", "SFT"]


def test_a_sweep_over_beta_is_judged_by_accuracy(tmp_path, capsys):
    def run(beta, accuracy):
        folder = run_with(tmp_path / beta, dpo_lines(accuracy), name="dpo", beta=beta)
        config = load_config(folder / "config.yaml")
        return sweep.Run(Point({"method.beta": beta}, []), config, "finished")

    sweep._show([run("0.1", 0.5), run("0.5", 0.9)])
    assert [" ".join(line.split()) for line in capsys.readouterr().out.strip().splitlines()] == [
        "method.beta status step loss val_loss val_accuracy val_margin",
        "0.1 finished 2 0.6000 0.4000 0.5000 1.5000",
        "0.5 finished 2 0.6000 0.4000 0.9000 1.5000 <- most accurate",
    ]


def test_the_model_card_names_the_method(tmp_path):
    manifest = Manifest.read(RELEASED)
    write_model_card(tmp_path, manifest, b"", is_adapter=False)
    assert "supervised fine-tuning" in (tmp_path / "README.md").read_text()

    manifest = replace(manifest, config=manifest.config | {"method": {"name": "dpo", "beta": 0.3}})
    write_model_card(tmp_path, manifest, as_bytes(dpo_lines()), is_adapter=False)
    card = (tmp_path / "README.md").read_text()
    assert all(words in card for words in ("preference optimization", "beta: 0.3", "val_rewards/accuracies: 0.75"))
    assert "sft" not in card.lower()
    assert yaml.safe_load(card.split("---")[1])["tags"] == ["meshtune", "dpo"]
