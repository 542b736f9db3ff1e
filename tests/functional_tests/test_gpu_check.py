"""The GPU's scripts on the CPU, so that they are in working order when a GPU comes."""

import json
import os
import re
import subprocess
import sys

import pytest

from benchmarks.gpu import check, kit, roofline
from benchmarks.gpu.models import MODELS
from benchmarks.gpu.workloads import WORKLOADS
from tests.sweeps import exhaustive


@pytest.mark.parametrize(
    ("selection", "only", "count"),
    [("not exhaustive", ["--only", "tests", "8b-lora-meshtune"], 2), *exhaustive(("", [], 8))],
    ids=["a part", "whole"],
)
def test_the_check_passes_at_toy_sizes(tmp_path, selection, only, count):
    command = [sys.executable, "-m", "benchmarks.gpu.check", f"--output={tmp_path}", *only]
    subprocess.run(command, cwd=check.ROOT, check=True, env=os.environ | {"PYTEST_ADDOPTS": f"-m '{selection}'"})
    tests, *others = json.loads((tmp_path / "report.json").read_text())["parts"]
    assert list(tests["tests"].values()).count("passed") >= 9
    figures = [case for part in others for case in part.get("figures", ())]
    assert len({(case["workload"], case["trainer"], case["shared_prefix"]) for case in figures}) == count
    assert "says nothing of a GPU" in (tmp_path / "report.md").read_text()


def test_a_part_that_crashes_or_hangs_does_not_stop_the_others(tmp_path):
    scripts = {"crash": "import os; os.write(1, b'last words'); os.abort()", "hang": "import time; time.sleep(99)"}
    parts = [
        check.Part(name, [sys.executable, "-c", script], 1 if name == "crash" else 0.01)
        for name, script in scripts.items()
    ]
    parts.append(check.Part("fine", [sys.executable, "-c", ""], 1))
    assert not check.check(parts, [{"name": "A card", "gib": 80, "cuda": "13.0"}], tmp_path)
    report, text = json.loads((tmp_path / "report.json").read_text()), (tmp_path / "report.md").read_text()
    assert [part["status"] for part in report["parts"]] == ["failed", "failed", "passed"]
    assert all(words in text for words in ("GPU check: failed", "A card", "last words", "no end in", "torch 2."))


def test_the_kit_has_whatever_the_source_always_imports():
    sources = [file for folder in ("components", "recipes") for file in (check.ROOT / folder).rglob("*.py")]
    imported = {name for file in sources for name in re.findall(r"^(?:import|from) (\w+)", file.read_text(), re.M)}
    packed = {name.replace("-", "_") for name in kit.PURE} | {"hydra", "pyarrow", "pydantic_core", "meshtune"}
    brought = {"filelock", "huggingface_hub", "jinja2", "numpy", "safetensors", "tokenizers", "tqdm", "yaml"}
    assert imported - sys.stdlib_module_names - packed - brought == {"torch", "transformers"}


def test_every_shipped_model_has_its_sizes_listed():
    assert {path.stem for path in (check.ROOT / "configs/model").glob("*.yaml")} <= MODELS.keys()


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_roofline_counts_the_matmuls_that_a_run_logs(name):
    workload = WORKLOADS[name].toy()
    costs, useful = roofline.count_step(workload, False, roofline.Rates(), fused=True)
    attention = 8 * 2 * 12 * 64 * (63 * 64 // 2)
    matmuls = sum(cost.flops for kind, cost in costs.items() if "matmuls" in kind)
    assert matmuls == pytest.approx(
        useful - attention, rel=0.07
    )  # The first layer's input needs no gradient under LoRA.
    unfused, _ = roofline.count_step(workload, False, roofline.Rates(), fused=False)
    assert sum(cost.bytes for cost in unfused.values()) > 1.5 * sum(cost.bytes for cost in costs.values())
