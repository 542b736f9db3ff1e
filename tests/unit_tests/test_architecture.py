"""What docs/architecture.md says of the code, where import-linter cannot hold it."""

import re
import sys
from pathlib import Path
from types import ModuleType

import torch

from meshtune import load_config
from meshtune.components.config import method as config_method
from meshtune.components.model.source import ModelSource
from meshtune.recipes.trainer import Trainer
from meshtune.recipes.verify import verify
from tests import reference
from tests.harness import Job, record
from tests.ranks import run_on_ranks
from tests.tiny_models import random_pairs

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")


def test_every_replaced_forward_is_in_one_folder_and_in_the_table():
    sources = [*(ROOT / "components").rglob("*.py"), *(ROOT / "recipes").glob("*.py")]
    pattern = re.compile(r'\.forward(, [\w\[\]]+)? = |replaced\([\w.]+, "forward"')
    replacing = [path for path in sources if pattern.search(path.read_text(encoding="utf-8"))]
    table = PAGE.partition("## Replaced forwards")[2].partition("\n## ")[0]
    for name in ("model/vision.py", "model/encodings.py"):  # The page tells of them below the table.
        assert f"`{name}`" in table
        replacing.remove(ROOT / "components" / name)
    assert {path.parent.name for path in replacing} == {"patching"}
    assert set(re.findall(r"^\| `(\w+\.py)`", table, re.MULTILINE)) == {path.name for path in replacing}


def test_every_file_that_the_page_names_exists():
    files = [
        path.as_posix()
        for folder in ("meshtune", "components", "recipes", "tests", "benchmarks")
        for path in (ROOT / folder).rglob("*.py")
    ]
    named = set(re.findall(r"`([\w/]+\.py)`", PAGE))
    assert named and not [name for name in named if not any(file.endswith(f"/{name}") for file in files)]


def train_with_the_pages_method(job):
    section, method = re.findall(r"```python\n(.*?)```", PAGE.partition("## Adding a method")[2], re.DOTALL)
    exec(section, vars(config_method))
    module = sys.modules["meshtune.components.methods.margin"] = ModuleType("margin")
    exec(method, vars(module))
    config = load_config(job.yaml, ["distributed.cp_size=2"]).model_copy(
        update={"method": config_method.MarginConfig()}
    )
    trainer = Trainer(config, ModelSource.open(config.model))
    trainer.load_initial_weights()
    return record(trainer), verify(config, steps=1)


def test_the_method_on_the_page_needs_nothing_else(tmp_path):
    def margin_loss(model, pairs):
        sides = [[reference.label_log_probs(model, row).mean() for row in pair.values()] for pair in pairs]
        loss = sum(torch.log1p(torch.exp(-2 * (good - bad))) for good, bad in sides) / len(pairs)
        return loss, {"accuracy": sum(bool(good > bad) for good, bad in sides) / len(pairs)}

    job = Job.create(tmp_path, rows=random_pairs(7), batch_size=4)
    trace, is_verified = run_on_ranks(2, train_with_the_pages_method, job)[0]
    reference.assert_same_training(trace, job.expected(method=margin_loss))
    assert is_verified


def test_a_method_is_under_80_lines():
    assert max(len(path.read_text().splitlines()) for path in (ROOT / "components/methods").glob("*.py")) < 80
