"""oneDNN's matmul, which these tests ask for by name, so that they cover it on every CPU."""

import itertools
from collections import Counter

import pytest
import torch

from meshtune import UserError, load_config
from meshtune.components.device import matmul, onednn
from meshtune.components.model.source import ModelSource
from meshtune.recipes.estimator import Estimator
from meshtune.recipes.finished_run import frozen_on_one_device
from tests.harness import Job, results
from tests.ranks import run_on_ranks
from tests.unit_tests.checkpoint.test_resume import LONG, run_until
from tests.unit_tests.model import test_lora
from tests.unit_tests.recipes.test_speed_features import Operations

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="this torch is not built for x86")
TP, MEGATRON = "distributed.tp_size=2", "distributed.strategy=megatron_fsdp"


@pytest.fixture(autouse=True)
def _onednn_afresh(monkeypatch):
    monkeypatch.setenv("MESHTUNE_MATMUL", "onednn")
    monkeypatch.setattr(onednn, "_limit_kernel_caches", lambda: None)
    onednn._is_chosen.cache_clear()
    yield
    onednn._is_chosen.cache_clear()


def layouts(rows, columns):
    whole = torch.randn(rows + 2, columns + 3)
    yield from (torch.randn(rows, columns), torch.randn(columns, rows).T, whole[1:-1, 1:-2])
    yield torch.randn(1, columns).expand(rows, columns)


@pytest.mark.parametrize("sizes", [(5, 7, 23), (23, 7, 5), (1, 7, 1), (9, 1, 9), (0, 3, 4), (3, 0, 4)])
def test_products_and_sums_in_every_layout(monkeypatch, sizes):
    monkeypatch.setattr(matmul, "_BLOCK", 8)
    torch.manual_seed(0)
    rows, inner, columns = sizes
    for left, right in itertools.product(layouts(rows, inner), layouts(inner, columns)):
        exact, bias = (left.double() @ right.double()).float(), torch.randn(columns)
        torch.testing.assert_close(matmul.product(left[None], right, bias), exact[None] + bias)
        total = torch.full((rows, columns), torch.nan)
        matmul.add_product(total, left, right, 0.5, overwrite=True)
        matmul.add_product(total, left, right, 2)
        torch.testing.assert_close(total, 2.5 * exact)


@pytest.mark.parametrize(
    ("instructions", "is_amd", "choice", "expected"),
    [
        ("AVX512", True, "", True),
        ("AVX512", False, "", False),
        ("AVX2", True, "", False),
        ("AVX512", True, "torch", False),
        ("AVX2", False, "onednn", True),
    ],
)
def test_the_choice_follows_from_the_cpu_and_is_said_once(monkeypatch, caplog, instructions, is_amd, choice, expected):
    assert "sse4a" in torch.cpu.get_capabilities()
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instructions)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"sse4a": is_amd})
    monkeypatch.setenv("MESHTUNE_MATMUL", choice)
    large = torch.ones(256, 256)
    assert [onednn.takes(large, large) for _ in range(2)] == [expected] * 2
    assert onednn.takes(large[:2], large) == (choice == "onednn")
    assert not onednn.takes(large.bfloat16(), large.bfloat16())
    assert caplog.text.count("use oneDNN") == expected


def test_a_library_that_rounds_its_inputs_is_left_out(monkeypatch, caplog):
    monkeypatch.setattr(onednn, "product", lambda left, right: left.half().float() @ right)
    assert not onednn.takes(torch.ones(2, 2), torch.ones(2, 2))
    assert "does not compute in true fp32" in caplog.text


def test_an_unknown_library_is_refused(monkeypatch, job):
    monkeypatch.setenv("MESHTUNE_MATMUL", "blis")
    config = load_config(job.yaml)
    for start in (
        job.trainer,
        lambda: Estimator(config, "cpu"),
        lambda: frozen_on_one_device(ModelSource.open(config.model)),
    ):
        with pytest.raises(UserError, match=r"MESHTUNE_MATMUL is 'blis'\. Set it to auto, onednn or torch"):
            start()


def matmuls_of_a_step(job, cases):
    found = []
    for case in cases:
        trainer = job.trainer(f"step_scheduler.local_batch_size=8 {case}")
        with Operations() as operations:
            trainer.compute_gradients(1)
        found.append(Counter({name: operations.counts[name] for name in ("_linear_pointwise", "mm", "addmm")}))
    return found


def test_it_runs_every_large_matmul_of_a_step_but_the_sum_over_the_vocabulary(job):
    """Two blocks of seven layers, and the head, each have three. Under LoRA, two, but the first inputs need none."""
    full, lora = matmuls_of_a_step(job, ["", "peft.dim=4"])
    assert +full == {"_linear_pointwise": 3 * 15 - 1, "mm": 1}
    assert lora["_linear_pointwise"] == 2 * 15 - 3 - 1


def test_it_trains_as_the_reference_does_on_every_layout(tmp_path):
    job = Job.create(tmp_path, "llama_biases")
    cases = ["", "distributed.strategy=ddp", MEGATRON, TP, f"{TP} {MEGATRON}", "distributed.pp_size=2"]
    job.check(2, [f"step_scheduler.local_batch_size=2 {case}" for case in cases])


def test_lora_trains_as_stock_peft_does(tmp_path):
    test_lora.check(test_lora.short_job(tmp_path, "llama_biases"), 2, ["", "distributed.strategy=ddp", TP])


def test_a_run_resumes_bitwise_in_another_process(job):
    job.run(f"{LONG} output_dir={job.folder}/unbroken")
    run_on_ranks(1, run_until, job, LONG, 4)
    job.run(LONG)
    assert results(job) == results(job, job.folder / "unbroken")
