"""Whatever makes a step faster leaves its result alone. Speed itself is measured in benchmarks/."""

import os
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.llama import modeling_llama

from meshtune import load_config
from meshtune.components.loss import cross_entropy
from meshtune.components.model.flops import peak_tflops
from meshtune.components.model.language_model import ForwardPath
from meshtune.recipes.data import show_data
from tests import reference
from tests.harness import Job, record
from tests.ranks import run_on_ranks
from tests.tiny_models import random_rows


def random_tree(generator, count):
    """Each row goes on from a random point of an earlier one: branches, duplicates, and prefixes of other rows."""
    rows = [{"input_ids": generator.integers(0, 127, 30).tolist(), "labels": [5] * 30}]
    while len(rows) < count:
        earlier = rows[generator.integers(len(rows))]
        ids = earlier["input_ids"][: generator.choice([0, 1, generator.integers(60), 999])]
        ids = ids + generator.integers(0, 127, max(2 - len(ids), generator.choice([0, 1, 4, 40]))).tolist()
        labels = np.where(generator.random(len(ids)) < generator.random(), ids, -100).tolist()
        labels[generator.integers(1, len(ids))] = 9  # A target of its own, at a position that others share.
        rows.append(earlier if generator.random() < 0.15 else {"input_ids": ids, "labels": labels})
    return rows


@pytest.mark.parametrize("seed", range(12))
def test_random_prefix_trees_train_as_separate_samples_do(tmp_path, seed):
    generator = np.random.default_rng(seed)
    model = ["llama", "qwen3", "mistral", "gemma2"][seed % 4]
    job = Job.create(tmp_path, model, rows=random_tree(generator, 12), batch_size=12)
    trainer = job.trainer(f"step_scheduler.token_budget={generator.choice([35, 55])}")
    assert len(trainer.engine.splitter.split(trainer.batches[1])[0]) > 1
    reference.assert_same_training(record(trainer), job.expected())
    result = trainer.compute_gradients(1)
    assert result.num_computed_tokens < result.num_tokens - 12


def test_a_shortcut_that_would_be_wrong_is_left_out(monkeypatch, tmp_path):
    """This norm passes for the usual one on the values that it is tried with."""
    forward = modeling_llama.LlamaRMSNorm.forward
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", lambda self, x: forward(self, x).clamp(min=-0.5))
    job = Job.create(tmp_path)
    trainer = job.trainer()
    assert trainer.engine.model.path == ForwardPath(shortcuts=False)
    reference.assert_same_training(record(trainer), job.expected())


@pytest.mark.parametrize("model", ["llama", "gemma2", "qwen2"])
def test_a_lone_process_sums_the_heads_gradient_over_chunks_and_micro_batches(monkeypatch, tmp_path, model):
    monkeypatch.setitem(cross_entropy.CHUNK_ROWS, "cpu", 5)
    job = Job.create(tmp_path, model)
    reference.assert_same_training(job.trace("step_scheduler.local_batch_size=3"), job.expected())


def test_a_micro_batch_is_freed_before_the_next_one_starts(tmp_path):
    trainer = Job.create(tmp_path).trainer("step_scheduler.local_batch_size=2")
    losses, alive = [], []
    trainer.engine.sharder.module.register_forward_hook(lambda _, __, loss: losses.append(weakref.ref(loss)))
    trainer.engine.sharder.module.register_forward_pre_hook(
        lambda *_: alive.extend(loss() is not None for loss in losses)
    )
    trainer.compute_gradients(1)
    assert alive
    assert not any(alive)


def kernels_built_again(job, precision, own_settings):
    """Of 100 that run twice after a step. It needs a process of its own, since oneDNN reads its limits once."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.pop(name, None)
    os.environ.update(own_settings)
    job.trainer(f"precision={precision}").compute_gradients(1)
    inputs = [torch.ones(size).to_mkldnn() for size in range(1, 101)]
    for values in inputs:
        values.relu()
    with (job.folder / "kernels.log").open("w+") as log:
        os.dup2(log.fileno(), 1)
        with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON_CREATION):
            for values in inputs:
                values.relu()
    return (job.folder / "kernels.log").read_text().count("create:cache_miss"), os.environ.get("LRU_CACHE_CAPACITY")


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize(
    ("precision", "own_settings", "expected"),
    [
        ("bf16", {}, (100, "64")),
        ("bf16", {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "500", "LRU_CACHE_CAPACITY": "7"}, (0, "7")),
        ("fp32", {"MESHTUNE_MATMUL": "torch"}, (0, None)),
        ("fp32", {"MESHTUNE_MATMUL": "onednn"}, (100, "64")),
    ],
)
def test_a_run_on_onednn_limits_the_kernel_caches_that_the_user_has_not(job, precision, own_settings, expected):
    assert run_on_ranks(1, kernels_built_again, job, precision, own_settings) == [expected]


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[function.overloadpacket.__name__] += 1
        return function(*args, **kwargs or {})


def test_the_micro_batches_of_a_step_never_read_a_value_back(job):
    trainer = job.trainer("step_scheduler.local_batch_size=2")
    trainer.compute_gradients(1)  # The first pass of all reads the model's logit scale.
    with Operations() as seen:
        trainer.engine.step.forward_backward(trainer.engine.splitter.split(trainer.batches[2])[0], 1.0)
        trainer.engine.sharder.gradient_norm()
    assert seen.counts["mm"]
    assert not seen.counts.keys() & {"_local_scalar_dense", "nonzero", "is_nonzero", "equal", "masked_select"}


@pytest.mark.parametrize("overrides", ["", "peft.dim=4"])
def test_the_flops_are_those_of_the_matmuls_that_ran(tmp_path, overrides):
    rows = [{"input_ids": list(range(30)), "labels": [-100] * 20 + list(range(20, 30))}] * 3
    trainer = Job.create(tmp_path, rows=rows, num_hidden_layers=8).trainer(overrides)
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        result = trainer.compute_gradients(1)
    counts = counter.get_flop_counts()["Global"]
    attention = 8 * 12 * 64 * (29 * 30 // 2)
    matmuls = sum(
        count for operation, count in counts.items() if "mm" in str(operation) and "bmm" not in str(operation)
    )
    assert result.flops - attention == pytest.approx(matmuls, rel=0.03)


def test_the_peak_is_known_only_for_listed_cards():
    cards = "NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-80GB", "NVIDIA L40", "NVIDIA RTX A1000"
    assert [peak_tflops(card) for card in cards] == [989, 756, 312, None, None]


def test_compiled_blocks_are_exact_and_compiled_once_for_all_lengths_and_layers(tmp_path, monkeypatch):
    # Tracing is what could go wrong on our side. Generating code for the traces would take a minute.
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda *args, **options: compile_(*args, **options, backend="aot_eager"))
    job = Job.create(tmp_path, rows=random_rows(16, longest=70), num_hidden_layers=6)
    trainer = job.trainer(
        "compile.enabled=true step_scheduler.local_batch_size=3 distributed.activation_checkpointing=true"
    )
    counters.clear()
    trainer.compute_gradients(1)
    trainer.engine.optimizer.zero_grad()
    graphs = counters["stats"]["unique_graphs"]
    reference.assert_same_training(record(trainer), job.expected())
    assert 0 < graphs == counters["stats"]["unique_graphs"] < 6
    torch.compiler.reset()


def test_the_data_command_foretells_the_tokens_that_a_run_computes(job, capsys):
    show_data(load_config(job.yaml), None)
    job.run()
    computed, tokens = (sum(line[key] for line in job.metrics()) for key in ("num_computed_tokens", "num_tokens"))
    assert f"compute {computed} of their {tokens} tokens" in capsys.readouterr().out
    assert all(line["tflops"] > 0 and "mfu" not in line for line in job.metrics())
