"""Images under the compiled kernels. Without a GPU those are traced but not generated."""

import pytest
import torch

from meshtune import load_config
from meshtune.recipes.verify import verify
from tests.kernels import compile_on_the_cpu, count_calls
from tests.sweeps import exhaustive

pytest.importorskip("PIL")
pytestmark = pytest.mark.uses_gpu_if_any


@pytest.mark.parametrize("family", ["gemma3", *exhaustive("qwen3_vl")])
def test_bidirectional_blocks_and_deepstack_in_bf16(tmp_path, monkeypatch, family):
    from tests.unit_tests.vision.helpers import TRAINED, ImageJob

    if not torch.cuda.device_count():
        compile_on_the_cpu(monkeypatch)
    calls, job = count_calls(monkeypatch), ImageJob.create(tmp_path, family)
    assert verify(load_config(job.yaml, ["precision=bf16", TRAINED]), steps=1)
    assert calls["attention"]
