"""What only a CUDA device can show. The L2 scripts cover several GPUs."""

import importlib.util

import pytest
import torch
from transformers.models.llama import modeling_llama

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


def trace_with_transformer_engine_norms(job, overrides):
    from transformer_engine.pytorch import RMSNorm

    modeling_llama.LlamaRMSNorm = lambda size, eps: RMSNorm(size, eps=eps)
    return job.trace(overrides)


@pytest.mark.parametrize("strategy", ["fsdp2", "ddp", "megatron_fsdp"])
def test_transformer_engines_norms_find_their_parameters(job, strategy):
    if importlib.util.find_spec("transformer_engine") is None:
        pytest.skip("needs Transformer Engine")
    # In bf16 even a lone process goes through the sharder.
    found = run_in_fresh_process(
        trace_with_transformer_engine_norms, job, f"precision=bf16 distributed.strategy={strategy}"
    )
    assert max(reference.gradient_errors(found.gradients[0], job.expected().gradients[0]).values()) < 0.1
