"""A run folder that an earlier release wrote still opens, whole."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from meshtune.cli import main
from tests.harness import Job


@pytest.mark.parametrize("stored", sorted(Path(__file__).parent.glob("format_*")), ids=lambda path: path.name)
def test_a_stored_run_exports_and_resumes(stored, tmp_path, monkeypatch):
    job = Job(shutil.copytree(stored, tmp_path / "job"), rows=[], batch_size=2)
    monkeypatch.chdir(job.folder)
    main(["export", "run", "--output", "exported"])
    torch.testing.assert_close(load_file("exported/model.safetensors"), job.final_weights(), rtol=0, atol=0)

    earlier = job.metrics()
    job.run()
    job.run("output_dir=unbroken")
    assert job.metrics()[:2] == earlier
    expected = [line["loss"] for line in job.metrics(output=job.folder / "unbroken")]
    assert [line["loss"] for line in job.metrics()] == pytest.approx(expected, rel=1e-5)
