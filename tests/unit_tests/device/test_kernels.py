"""The compiled kernels in fp32, where the tolerance is tight. tests/gpu_tests has them in bf16."""

import pytest
import torch

from meshtune.components.device import kernels, matmul
from meshtune.components.loss import cross_entropy
from tests import reference
from tests.harness import Job, record
from tests.kernels import (
    DISTILLING,
    KERNELS,
    compile_on_the_cpu,
    count_calls,
    graphs_compiled,
    start_afresh,
    variants_tried,
)
from tests.ranks import run_on_ranks
from tests.tiny_models import random_rows
from tests.unit_tests.methods.helpers import distill_formula, distill_job, overrides

AC = "distributed.activation_checkpointing=true"


def trace_compiled(job, keys):
    with pytest.MonkeyPatch.context() as monkeypatch:
        compile_on_the_cpu(monkeypatch)
        start_afresh(monkeypatch)
        monkeypatch.setitem(cross_entropy.CHUNK_ROWS, "cpu", 100)
        calls, trainer, before = count_calls(monkeypatch), job.trainer(keys), graphs_compiled()
        trace = record(trainer)
        assert graphs_compiled() - before == variants_tried(), "something was compiled outside a trial"
        return trace, {name for name, count in calls.items() if count}


def long_job(folder, model, **changes):
    return Job.create(folder, model, rows=random_rows(7, longest=300), batch_size=4, **changes)


def test_soft_caps_windows_and_gemmas_norm_under_activation_checkpointing(tmp_path):
    job = long_job(tmp_path, "gemma2", sliding_window=150)
    trace, used = trace_compiled(job, f"{AC} step_scheduler.token_budget=400")
    reference.assert_same_training(trace, job.expected())
    assert used == set(KERNELS)


def test_sinks_one_key_head_and_a_cut_vocabulary_under_tensor_parallelism(tmp_path):
    job = long_job(tmp_path, "gpt_oss")
    trace, used = run_on_ranks(2, trace_compiled, job, "distributed.tp_size=2")[0]
    reference.assert_same_training(trace, job.expected())
    assert used == set(KERNELS) - {"rope", "activation"}  # Its RoPE takes half the angles, and its MLPs are experts.


def test_the_divergence_with_a_soft_cap_and_padding_rows(tmp_path):
    job = distill_job(tmp_path, "gemma2", "llama", {"vocab_size": 140}, vocab_size=127, num_hidden_layers=1)
    settings = {"divergence": "jsd", "beta": 0.3, "temperature": 2, "kd_ratio": 0.7}
    trace, used = trace_compiled(job, overrides(settings))
    reference.assert_same_training(trace, job.expected(method=distill_formula(job, **settings)))
    assert used == DISTILLING


def failing(*_):
    raise RuntimeError("no compiler")


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(
    ("spoil", "reason"),
    [(lambda _: failing, "no compiler"), (lambda function: lambda a, *rest: function(1.01 * a, *rest), "differ")],
    ids=["fails", "wrong"],
)
def test_a_kernel_that_fails_or_is_wrong_is_left_out_with_a_warning(job, monkeypatch, caplog, spoil, reason):
    monkeypatch.setattr(kernels.Kernel, "compile", lambda kernel, _: spoil(kernel.function))
    compile_on_the_cpu(monkeypatch)
    start_afresh(monkeypatch)
    # RMSNorm does not see the scale of its input.
    monkeypatch.setattr(KERNELS["norm"], "compile", lambda _: failing, raising=False)
    calls = count_calls(monkeypatch)
    reference.assert_same_training(job.trace(AC), job.expected())
    assert not any(calls.values())
    warnings = [entry.message for entry in caplog.records if entry.levelname == "WARNING"]
    assert len(warnings) == 5
    assert sum(reason in warning for warning in warnings) >= 4
    assert all("slower" in warning or "costs" in warning for warning in warnings)


def test_one_process_may_need_any_number_of_variants(monkeypatch):
    start_afresh(monkeypatch)
    calls = count_calls(monkeypatch)
    for width in range(2, 4 + torch._dynamo.config.recompile_limit):
        gate = torch.randn(5, width)
        found = KERNELS["activation"]((gate, gate + 1), "silu", compiled=True)
        torch.testing.assert_close(found, torch.nn.functional.silu(gate) * (gate + 1))
    assert calls["activation"] == torch._dynamo.config.recompile_limit + 2


@pytest.mark.parametrize("scale", [1, 0.25])
def test_bf16_products_are_summed_in_fp32(scale):
    total, ones = torch.full((2, 2), torch.nan), torch.ones(2, 2, dtype=torch.bfloat16)
    matmul.add_product(total, 512 * ones, ones, scale, overwrite=True)
    matmul.add_product(total, ones / 2, ones, scale)
    assert total.tolist() == [[1025 * scale] * 2] * 2
