"""What only a CUDA device can show. The L2 scripts cover several GPUs."""

import pytest
import torch

from tests import reference
from tests.harness import Job
from tests.ranks import run_in_fresh_process

pytestmark = [pytest.mark.uses_gpu_if_any, pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")]


def trace_on_gpu(job, overrides):
    assert torch.cuda.is_available()
    return job.trace(overrides)


@pytest.mark.parametrize("model", ["llama", "qwen3", "mixtral", "gpt2", "gemma2", "mistral"])
def test_one_gpu_equals_the_reference(tmp_path, model):
    job = Job.create(tmp_path, model)
    expected = job.expected()
    reference.assert_same_training(run_in_fresh_process(trace_on_gpu, job, "step_scheduler.token_budget=40"), expected)
    in_bf16 = run_in_fresh_process(trace_on_gpu, job, "precision=auto")
    assert in_bf16.losses == pytest.approx(expected.losses, rel=2e-2)
    assert in_bf16.norms == pytest.approx(expected.norms, rel=1e-1)
