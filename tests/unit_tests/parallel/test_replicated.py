"""One device and DDP: little traffic per micro-batch, fresh bf16 weights, and averaging that starts early."""

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.models.llama import modeling_llama

from tests import reference
from tests.harness import Job, record
from tests.ranks import run_on_ranks
from tests.tiny_models import random_rows

DDP, SINGLES = "distributed.strategy=ddp", "step_scheduler.local_batch_size=1"


class Traffic(TorchDispatchMode):
    """Bytes that operations other than matmuls read and write."""

    moved = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), function.overloadpacket.__name__
        if not (function.is_view or "mm" in name or "empty" in name or name == "_unsafe_view"):
            touches_rows_only = name in ("embedding", "index_add_")
            tensors = (args[1:], name == "embedding" and result) if touches_rows_only else (args, result)
            dense = [leaf for leaf in tree_leaves(tensors) if isinstance(leaf, torch.Tensor) and not leaf.is_sparse]
            self.moved += sum(tensor.nbytes for tensor in dense)
        return result


def bytes_per_parameter_and_micro_batch(job, overrides):
    trainer = job.trainer(f"precision=bf16 {SINGLES} {overrides}")
    batches, moved = trainer.engine.splitter.split(trainer.batches[1])[trainer.mesh.dp_rank], []
    for count in (2, 4):
        with Traffic() as traffic:
            trainer.engine.step.forward_backward(batches[:count], 1.0)
        moved.append(traffic.moved)
    return (moved[1] - moved[0]) / 2 / trainer.trained_parameters


@pytest.mark.parametrize(("world_size", "overrides", "tied"), [(1, "", True), (2, DDP, False)])
def test_a_micro_batch_in_bf16_moves_at_most_12_bytes_per_parameter(tmp_path, world_size, overrides, tied):
    rows = [{"input_ids": [first, 3, 4], "labels": [first, 3, 4]} for first in range(8)]
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "vocab_size": 4000, "tie_word_embeddings": tied}
    job = Job.create(tmp_path, rows=rows, **sizes)
    assert 5 < run_on_ranks(world_size, bytes_per_parameter_and_micro_batch, job, overrides)[0] <= 12


def test_each_step_in_bf16_starts_from_the_updated_weights_and_from_no_gradient(tmp_path):
    """A trainer that has only been given those weights computes the same bits."""
    job, overrides = Job.create(tmp_path, "qwen2"), f"precision=bf16 {SINGLES} optimizer.lr=0.1"
    trained, fresh = job.trainer(overrides), job.trainer(overrides)
    trained.apply_gradients(1, trained.compute_gradients(1))
    state = trained.engine.sharder.model.model.state_dict()
    assert {weight.dtype for weight in state.values()} == {torch.float32}
    fresh.engine.sharder.load(state.items())
    assert trained.compute_gradients(2) == fresh.compute_gradients(2)
    gradients = ({name: shard.grad for name, shard in one.engine.sharder.trainable.items()} for one in (trained, fresh))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def order_of_events(job):
    trainer, events, all_reduce = job.trainer(f"{DDP} {SINGLES}"), [], dist.all_reduce
    dist.all_reduce = lambda *args, **options: events.append("average") or all_reduce(*args, **options)
    for layer in trainer.engine.model.model.model.layers:
        layer.mlp.register_full_backward_pre_hook(lambda *_: events.append("block"))
    trainer.engine.step.forward_backward(trainer.engine.splitter.split(trainer.batches[1])[0][:2], 1.0)
    return events


def test_replicas_average_a_block_once_per_step_while_the_backward_pass_goes_on(job):
    first, last = ["block", "block"], ["block", "average", "block", "average"]
    assert run_on_ranks(2, order_of_events, job)[0] == [*first, *last, "average", "average"]  # The rest, and the loss.


def twice_through_each_block(call):
    return lambda layer, hidden, *args, **kwargs: call(layer, call(layer, hidden, *args, **kwargs), *args, **kwargs)


def train_looped(job):
    modeling_llama.LlamaDecoderLayer.__call__ = twice_through_each_block(modeling_llama.LlamaDecoderLayer.__call__)
    return record(job.trainer(f"{DDP} {SINGLES}"))


def test_a_block_that_runs_twice_is_averaged_after_both_passes(tmp_path, monkeypatch):
    job, layer = Job.create(tmp_path, rows=random_rows(8), batch_size=4), modeling_llama.LlamaDecoderLayer
    monkeypatch.setattr(layer, "__call__", twice_through_each_block(layer.__call__))
    reference.assert_same_training(run_on_ranks(2, train_looped, job)[0], job.expected())
