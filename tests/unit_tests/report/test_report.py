import json
import math
import os
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from meshtune import UserError
from meshtune.components.errors import RunError, Stopped
from meshtune.components.report import chart, page
from meshtune.components.report.run import Series
from meshtune.recipes.report import compare_runs
from meshtune.recipes.trainer import Trainer
from tests.harness import Job
from tests.tiny_models import write_rows
from tests.tokenizers import chat_tokenizer
from tests.unit_tests.report.pages import Page, write_run

RELEASED_RUN = Path(__file__).parents[1] / "checkpoint/format_1/run"


def plotted(report, key):
    (readings,) = report.curves(key)
    return [(step, pytest.approx(float(text.replace(",", "")), rel=1e-3)) for step, _, text in readings]


def before_step(monkeypatch, step, action):
    compute = Trainer.compute_gradients
    monkeypatch.setattr(Trainer, "compute_gradients", lambda self, at: (at == step and action()) or compute(self, at))


def test_a_run_reports_its_curves_its_data_and_its_labels(tmp_path):
    tokenizer = chat_tokenizer()
    job = Job.create(tmp_path, batch_size=2, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(job.model)
    rows = [{"prompt": f"<b>{number}</b>", "completion": "a & </mark>"} for number in range(5)]
    job.run(f"validation_dataset.path={write_rows(tmp_path / 'rows.jsonl', rows)}")

    report = Page(job.output / "report.html")
    assert report.texts(".//*[@id='state']") == ["Finished at step 3 of 3"]
    for key in ("loss", "val_loss", "grad_norm", "lr", "tokens_per_second", "peak_memory_gib"):
        assert plotted(report, key) == [(line["step"], line[key]) for line in job.metrics(key)]
    assert ["Layout", "one process on cpu, in float32"] in report.table("@id='setup'")
    tokens, labels = (str(sum(line[key] for line in job.metrics())) for key in ("num_tokens", "num_label_tokens"))
    assert report.table("@class='counts'")[1][1:] == ["5", "0", "0", "0", "5", tokens, labels]
    (sample,), (marked,) = report.texts(".//pre"), report.texts(".//mark")
    assert "<b>0</b>" in sample
    assert marked == "a & </mark><|im_end|>"


def test_a_run_that_is_stopped_then_fails_then_finishes_reports_each(job, monkeypatch):
    def fail():
        assert not (job.output / "report.html").exists(), "after a kill, the earlier start's report would be left"
        raise RunError("The disk <is> full.")

    def state():
        report = Page(job.output / "report.html")
        return *report.texts(".//*[@id='state']"), *report.texts("body/p"), len(plotted(report, "loss"))

    before_step(monkeypatch, 1, lambda: os.kill(os.getpid(), signal.SIGUSR1))
    with pytest.raises(Stopped):
        job.run()
    assert state() == ("Stopped after step 1 of 3", "Stopped by a signal.", 1)
    before_step(monkeypatch, 3, fail)
    with pytest.raises(RunError, match="disk"):
        job.run()
    assert state() == ("Failed after step 2 of 3", "The disk <is> full.", 2)
    monkeypatch.undo()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    job.run()
    assert state() == ("Finished at step 3 of 3", 3)


def test_a_report_that_cannot_be_written_costs_a_warning(job, monkeypatch, caplog):
    monkeypatch.setattr(page, "render", lambda runs: 1 / 0)
    job.run()
    assert "report.html: division by zero" in caplog.text

    (job.output / "report.html").write_text("mine")
    job.run("overwrite=true")
    assert "is not a meshtune report" in caplog.text
    assert (job.output / "report.html").read_text() == "mine"
    assert (job.output / "final" / "model.safetensors").exists()


def test_runs_are_overlaid_with_their_differences(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    first = write_run(tmp_path / "cp1/run", [4.0, 2.0, 1.0])
    second = write_run(tmp_path / "cp2/run", [4.0, 2.00002], distributed={"cp_size": 2}, seed=42)
    third = write_run(tmp_path / "lr/run", [4.0, 2.0, 1.5], optimizer={"_target_": "never.imported"})
    compare_runs([first, second, third], None)
    assert "comparison.html" in caplog.text

    report = Page(tmp_path / "comparison.html")
    assert [len(curve) for curve in report.curves("loss")] == [3, 2, 3]
    assert report.curves("loss_difference")[0] == [[1, 1, "0"], [2, 2, "1e-5"]]
    assert report.table("@id='differing'") == [
        ["", "cp1/run", "cp2/run", "lr/run"],
        ["distributed.cp_size", "1", "2", "1"],
        ["optimizer._target_", "torch.optim.AdamW", "torch.optim.AdamW", "never.imported"],
        ["optimizer.weight_decay", "0.01", "0.01", "null"],
    ]
    assert report.table("@id='agreement'")[1:] == [
        ["cp2/run", "1e-5 at step 2", "2"],
        ["lr/run", "50.0% at step 3", "3"],
    ]


def test_a_released_runs_folder_has_a_report_and_newer_keys_are_no_difference(tmp_path, caplog):
    old, new = (shutil.copytree(RELEASED_RUN, tmp_path / name) for name in ("old", "new"))
    config = new / "config.yaml"
    config.write_text(config.read_text().replace("compile:\n  enabled: false\n", ""))
    compare_runs([old], None)
    assert plotted(Page(old / "report.html"), "loss") == [(1, 2.765), (2, 2.738)]
    compare_runs([old, new], tmp_path / "new folder/both.html")
    report = Page(tmp_path / "new folder/both.html")
    assert report.table("@id='differing'") == []
    assert report.table("@id='agreement'")[1] == ["new", "identical", "identical", "2"]
    assert "WARNING" not in caplog.text


def test_only_a_report_is_replaced_and_only_a_run_is_read(tmp_path):
    run = write_run(tmp_path / "run", [1.0])
    for _ in range(2):
        compare_runs([run], tmp_path / "out.html")
    before = (run / "metrics.jsonl").read_text()
    for output in (run / "metrics.jsonl", run, run / "metrics.jsonl/below.html"):
        with pytest.raises(UserError, match="Name another file with --output"):
            compare_runs([run], output)
    assert (run / "metrics.jsonl").read_text() == before
    with pytest.raises(UserError, match="absent is not a run's folder"):
        compare_runs([run, tmp_path / "absent"], tmp_path / "out.html")


def test_damaged_files_odd_values_and_new_keys(tmp_path, caplog):
    run, empty = write_run(tmp_path / "run", [1.0, math.nan, math.inf, 0.0]), write_run(tmp_path / "empty", [])
    with (run / "metrics.jsonl").open("a") as file:
        file.write('[]\n{"step": 5, "new_key": -3, "note": "text", "mfu": null}\n{"step": 6, "lo')
    (run / "config.yaml").write_text("{")
    (run / "run_facts.json").write_text('{"data": 3}')
    compare_runs([run], None)
    report = Page(run / "report.html")
    assert [figure.get("data-metric") for figure in report.root.iter("figure")] == ["loss", "new_key"]
    assert (plotted(report, "loss"), plotted(report, "new_key")) == ([(1, 1), (4, 0)], [(5, -3)])
    assert "2 not finite" in report.texts(".//figcaption")[0]
    assert all(words in caplog.text for words in ("1 unreadable line(s). First: line 5", "config.yaml", "run_facts"))

    compare_runs([empty], None)
    assert "No step has been logged." in Page(empty / "report.html").texts(".//p")
    compare_runs([empty, run, run], tmp_path / "all.html")
    assert len(Page(tmp_path / "all.html").curves("loss")) == 2


@pytest.mark.parametrize("from_zero", [False, True])
@pytest.mark.parametrize(
    "values", [[0], [2.5], [3, 1, 2], [-4, 7], [1e-7, 3e-5], [1, 1.1, 9e4], [1234567, 1234599], [2.1, 2.1 + 1e-12]]
)
def test_a_point_lies_where_the_axes_say(values, from_zero):
    steps = np.arange(1, len(values) + 1)
    drawn = chart.draw("", "", {0: Series(steps, np.array(values, dtype=float))}, len(values), from_zero)
    scale = np.log10 if "log scale" in drawn.notes else np.asarray
    marks = scale([float(tick.label.replace(",", "").replace("k", "e3").replace("M", "e6")) for tick in drawn.y_ticks])
    x, y = np.array(json.loads("[[" + re.sub(" ", "],[", drawn.curves[0].line[1:]) + "]]")).T
    shares = np.interp(scale(values), marks, [tick.share for tick in drawn.y_ticks], left=np.nan, right=np.nan)
    assert 1 - y / chart.HEIGHT == pytest.approx(shares, abs=1e-3)
    assert x / chart.WIDTH == pytest.approx(steps / len(values), abs=1e-3)
