import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / "examples/llm_finetune/finetune.py"


@pytest.mark.parametrize(
    ("command", "override", "message"),
    [
        ([SCRIPT], "dataset.path=row.jsonl", "Did you mean rows.jsonl?"),
        (["-m", "meshtune", "train", "--nproc-per-node=2"], "validation_dataset.path=a/b/c", "no file matches"),
        (["-m", "meshtune", "plan"], "model.pretrained_model_name_or_path=./gone", "no such folder"),
    ],
)
def test_a_wrong_path_is_reported_before_torch_is_imported(job, command, override, message):
    words = [sys.executable, "-X", "importtime", *command, "--config", job.yaml, override]
    result = subprocess.run(words, cwd=job.folder, capture_output=True, text=True, timeout=100)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 2 and message in result.stderr
    assert "pydantic" in imported and not imported & {"torch", "transformers", "datasets"}
