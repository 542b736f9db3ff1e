"""A dozen unlike model types through the census's own code, and the faults that it must not file as anything else."""

import os
import time

import pytest

from benchmarks.census import cells, table
from benchmarks.census.cells import Cell, Outcome, run_cells, stored_cell
from meshtune import UserError
from meshtune.recipes.trainer import Trainer

FAST, PLAIN, REFUSED = Outcome.FAST, Outcome.PLAIN, Outcome.REFUSED
verify_as_the_census_does = cells._verify


@pytest.mark.parametrize(
    ("layout", "outcomes"),
    [
        ("alone", {"blt": PLAIN, "musicgen": Outcome.NOT_BUILDABLE}),
        ("fsdp2", {"zamba2": PLAIN, "roberta": PLAIN}),
        ("tp2", {"deepseek_v3": FAST, "gpt_oss": FAST, "bert": FAST, "bamba": PLAIN}),
        ("cp2", {"gemma4_text": FAST, "falcon": FAST, "bloom": REFUSED}),
        ("pp2", {"gemma3": FAST, "git": PLAIN}),
        ("ep2", {"glm4_moe": FAST, "dbrx": REFUSED}),
        ("sampler", {"deepseek_v3": FAST, "rwkv": PLAIN}),
    ],
)
def test_unlike_types_on_each_layout(tmp_path, layout, outcomes):
    for (model_type, outcome), cell in zip(outcomes.items(), run_cells(tmp_path, list(outcomes), layout), strict=True):
        assert cell.outcome is outcome, f"{model_type}: {cell.reason}"
        assert cell.counts == (outcome in (FAST, PLAIN)), model_type
        assert (cell.sharded is not None) == (layout == "tp2")
        assert stored_cell(tmp_path, model_type, layout) == cell


def die_on_llama(home, layout):
    return os._exit(3) if home.name == "llama" else verify_as_the_census_does(home, layout)


def hang(*_):
    time.sleep(60)


def with_doubled_gradients(*arguments):
    compute = Trainer.compute_gradients
    Trainer.compute_gradients = lambda trainer, step: (
        compute(trainer, step),
        trainer.engine.sharder.scale_gradients(2),
    )[0]
    return verify_as_the_census_does(*arguments)


def with_a_refusal_in_mid_run(*arguments):
    def refuse(*_):
        raise UserError("too late")

    Trainer.compute_gradients = refuse
    return verify_as_the_census_does(*arguments)


def test_a_crash_a_mismatch_a_late_refusal_and_a_hang_are_faults(tmp_path, monkeypatch):
    monkeypatch.setattr(cells, "_verify", die_on_llama)
    assert [cell.outcome for cell in run_cells(tmp_path, ["gpt2", "llama"], "alone")] == [FAST, Outcome.FAULT]

    faults = {with_doubled_gradients: "DIFFERS", with_a_refusal_in_mid_run: "too late", hang: "hang"}
    for fault, reason in faults.items():
        monkeypatch.setattr(cells, "_verify", fault)
        monkeypatch.setattr(cells, "TIMEOUT_SECONDS", 0.1 if fault is hang else 60)
        (cell,) = run_cells(tmp_path, ["llama"], "alone")
        assert cell.outcome is Outcome.FAULT and reason in cell.reason


def test_the_page_keeps_its_text_and_counts_only_well_sharded_types(tmp_path):
    page = tmp_path / "models.md"
    page.write_text("Text.\n\n")
    row = dict.fromkeys(cells.LAYOUTS, Cell(FAST))
    rows = {"a": row, "b": row | {"tp2": Cell(FAST, sharded=0.4), "cp2": Cell(REFUSED, "No. Use another.")}}
    for _ in range(2):
        table.write_page(page, rows)
    text = page.read_text()
    assert text.startswith("Text.") and text.count("| `b` | fast | fast | fast 40% | refused (1) | fast |") == 1
    assert "| **2** | **2** | **1** | **1** | **2** |" in text and "| 1 | 1 | No |" in text
