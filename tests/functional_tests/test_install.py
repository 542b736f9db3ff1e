"""The package works away from the checkout, where its symlinks must have become real folders."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.sweeps import exhaustive

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet"]


def wheel_of(source):
    subprocess.run([*PIP, "wheel", "--no-deps", "--no-build-isolation", "-w", source / "dist", source], check=True)
    return next((source / "dist").glob("*.whl"))


def git_url_of(source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy"]):
        subprocess.run([*git, *words], check=True)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [git_url_of, *exhaustive(wheel_of)])
def test_an_installed_copy_trains_with_a_shipped_config(job, package):
    source, site = job.folder / "source", job.folder / "site"
    for name in ("meshtune", "components", "recipes", "configs"):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [*PIP, "install", "--no-deps", "--no-build-isolation", "--target", site, package(source)], check=True
    )
    shutil.rmtree(source)

    options = {"cwd": job.folder, "env": os.environ | {"PYTHONPATH": str(site)}, "text": True}
    script = "from meshtune.components.config import loader; print(loader.__file__, loader.SHIPPED)"
    paths = subprocess.check_output([sys.executable, "-c", script], **options).split()
    assert all(path.startswith(str(site)) for path in paths)
    assert {path.stem for path in site.glob("meshtune/components/data/tokenizing/templates/*")} == {"alpaca", "chatml"}
    overrides = [f"model.pretrained_model_name_or_path={job.model}", "dataset.path=rows.jsonl"]
    subprocess.run([site / "bin/meshtune", "train", "--config", "smollm2_cpu", *overrides], check=True, **options)
    assert (job.folder / "runs/smollm2_cpu/final/model.safetensors").exists()
