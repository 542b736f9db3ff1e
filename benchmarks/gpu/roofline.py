"""An estimate of a step's time on an H100, from the operations that the real step dispatches on fake tensors.

Each operation takes as long as its arithmetic, its memory traffic or its launch, whichever is longest. Nothing is
measured, and the rates are assumptions. docs/performance.md has the method.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig

from benchmarks.gpu.workloads import LORA_RANK, WORKLOADS, Workload
from meshtune.components.config.schema import OptimizerConfig, PeftConfig
from meshtune.components.data.batching.split import BatchSplitter
from meshtune.components.device import kernels, matmul
from meshtune.components.loss import cross_entropy
from meshtune.components.loss.lazy_logits import LogitTransform
from meshtune.components.model import language_model
from meshtune.components.model.attention import block_sparse
from meshtune.components.model.flops import FlopCounter
from meshtune.components.model.language_model import ForwardPath, build_model
from meshtune.components.model.patching import head
from meshtune.components.model.source import ModelSource
from meshtune.components.optim.optimizer import build_optimizer
from meshtune.components.parallel import parallelize
from meshtune.components.parallel.context import LocalShare
from meshtune.components.parallel.mesh import Mesh
from meshtune.components.parallel.replicated import ReplicatedSharder
from meshtune.components.parallel.sharder import Inventory
from meshtune.components.parallel.step import Step

FAKE = torch.device("meta")
PEAK_FLOPS, PEAK_BYTES, LAUNCH_SECONDS = 989e12, 3.35e12, 3e-6  # The first two are the H100 SXM's data sheet's.
MATMULS = {"mm", "addmm", "addmm_", "bmm"}
LOOKUPS = {"embedding", "index_select", "index", "gather"}
OVERWRITING = {"copy_", "zero_", "fill_", "_foreach_copy_"}
FREE = {"empty", "new_empty", "empty_like", "empty_strided", "detach", "_unsafe_view", "lift_fresh", "_indices"}
FREE |= {"_values", "_sparse_coo_tensor_with_dims_and_tensors"}


class Rates(NamedTuple):
    """As shares of the peak."""

    matmuls: float = 0.7
    attention: float = 0.4
    memory: float = 0.85


@dataclass
class Cost:
    flops: float = 0
    bytes: float = 0
    launches: int = 0
    seconds: float = 0


class Counter(TorchDispatchMode):
    def __init__(self, rates: Rates) -> None:
        super().__init__()
        self.rates, self.part = rates, ""
        self.costs: dict[str, Cost] = defaultdict(Cost)

    def add(self, kind: str, flops: float, moved: float) -> None:
        cost, rate = self.costs[self.part or kind], self.rates.attention if kind == "attention" else self.rates.matmuls
        cost.flops, cost.bytes, cost.launches = cost.flops + flops, cost.bytes + moved, cost.launches + 1
        cost.seconds += max(flops / (rate * PEAK_FLOPS), moved / (self.rates.memory * PEAK_BYTES), LAUNCH_SECONDS)

    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), operation.overloadpacket.__name__
        result = operation(*args, **kwargs)
        kwargs.pop("out", None)
        if operation.is_view or name in FREE or not size((args, result)) or (size(result) == 0 and result is not None):
            return result
        read, written = size((args, kwargs)), size(result)
        if name in MATMULS:
            left, right = [given for given in args if isinstance(given, Tensor)][-2:]
            is_thin = min(*left.shape, *right.shape) <= LORA_RANK
            read -= size(args[0]) * (kwargs.get("beta") == 0)
            self.add("adapters' matmuls" if is_thin else "matmuls", 2 * left.numel() * right.shape[-1], read + written)
            return result
        if name in LOOKUPS:
            read = written
        elif name == "index_put_":
            read, written = 2 * size(args[2]), size(args[2])
        elif name == "_fused_adamw_":
            written = size((args[0], args[2], args[3]))
        elif result is None:
            written = size(args[0])
        self.add("other passes", 0, read + written - size(args[0]) * (name in OVERWRITING))
        return result


def size(tree: Any) -> int:
    """Bytes on the device. A sparse tensor is only ever taken apart."""
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.is_meta and not leaf.is_sparse)
    return sum(tensor.nbytes for tensor in tensors)


class Fused(torch.autograd.Function):
    """Stands in for a compiled kernel: each way, it reads its inputs once and writes its outputs once."""

    @staticmethod
    def forward(ctx: Any, counter: Counter, kernel: kernels.Kernel, *arguments: Any) -> Any:
        ctx.counter, ctx.arguments, ctx.kind, ctx.flops = counter, arguments, "fused kernels", 0
        with _disable_current_modes():
            if kernel is block_sparse.flex:
                query, tables = arguments[0], arguments[4]
                tiles = int(tables["kv_num_blocks"].sum() + tables["full_kv_num_blocks"].sum())
                ctx.kind, ctx.flops = "attention", 4 * tiles * block_sparse.TILE**2 * query[0].numel()
                result = torch.empty_like(query)
            else:
                result = kernel.function(*arguments)
        counter.add(ctx.kind, ctx.flops, size((arguments, result)))
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        wanted = zip(ctx.arguments, ctx.needs_input_grad[2:], strict=True)
        results = [torch.empty_like(given) if needed else None for given, needed in wanted]
        # Flex attention's backward pass has seven matmuls to the forward pass's two.
        ctx.counter.add(ctx.kind, 3.5 * ctx.flops, size((ctx.arguments, grads, results)))
        return None, None, *results


@contextmanager
def as_on_a_gpu(counter: Counter, fused: bool) -> Iterator[None]:
    def variant(kernel: kernels.Kernel, *_: Any) -> Callable[..., Any] | None:
        return partial(Fused.apply, counter, kernel) if fused or kernel is block_sparse.flex else None

    with ExitStack() as stack:
        for owner, name, value in [
            (kernels.Kernel, "variant", variant),
            (matmul, "_matmul_can_add", lambda _: fused),
            (cross_entropy, "CHUNK_ROWS", {"meta": cross_entropy.CHUNK_ROWS["cuda"]}),
            (head, "_fit", lambda *_: LogitTransform()),
            (language_model, "on_device", lambda array, device: torch.tensor(array, device=device)),
            (sys.modules[torch.optim.Adam.__module__], "_device_dtype_check_for_fused", lambda *_, **__: None),
        ]:
            stack.enter_context(patch.object(owner, name, value))
        yield


def count_step(workload: Workload, shared: bool, rates: Rates, fused: bool) -> tuple[dict[str, Cost], float]:
    """The second step's costs by kind, and its useful FLOPs as a run would log them."""
    source = ModelSource(AutoConfig.for_model(**workload.model), None, None)
    model = build_model(source, ForwardPath(compiled=True), PeftConfig(dim=LORA_RANK) if workload.lora else None, FAKE)
    stock = model.model
    parallelize._store_frozen_weights_as(torch.bfloat16, stock)
    inventory = Inventory({name: tensor.shape for name, tensor in stock.state_dict().items()})
    sharder = ReplicatedSharder(model, Mesh(FAKE), inventory, torch.bfloat16)
    optimizer = build_optimizer(OptimizerConfig.model_validate({}), sharder.trainable.values())
    (batches,) = BatchSplitter(max_tokens=workload.token_budget).split(workload.samples(shared))
    for of_step in (batches[:1], batches):  # The first makes the optimizer's state.
        with as_on_a_gpu(counter := Counter(rates), fused), counter:
            Step(sharder, LocalShare()).forward_backward(of_step, 1.0)
            counter.part = "clipping, optimizer and cast"
            torch._foreach_norm([shard.grad for shard in sharder.trainable.values()])
            sharder.scale_gradients(0.5)
            optimizer.step()
            sharder.after_update()
    return counter.costs, sum(map(FlopCounter(model), batches))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in Rates._field_defaults.items():
        parser.add_argument(f"--{name}", type=float, default=default, help=f"share of the peak (default: {default})")
    parser.add_argument("--unfused", action="store_true", help="as if only the attention kernel passed its trial")
    parser.add_argument("--toy", action="store_true", help="small models, to try this script")
    arguments = parser.parse_args()
    rates = Rates(*(getattr(arguments, name) for name in Rates._fields))
    print(f"Estimates, not measurements: one step on an H100, at these shares of its peak: {rates._asdict()}")
    for workload in WORKLOADS.values():
        workload = workload.toy() if arguments.toy else workload
        for shared in (False, True):
            costs, useful = count_step(workload, shared, rates, fused=not arguments.unfused)
            costs["total"] = Cost(*map(sum, zip(*(vars(cost).values() for cost in costs.values()), strict=True)))
            seconds, tokens = costs["total"].seconds, sum(map(len, workload.samples(shared)))
            speed = f"{tokens / seconds:,.0f} tokens/s, {useful / seconds / 1e12:.0f} useful TFLOP/s"
            print(f"\n{workload.name}, {'with' if shared else 'no'} shared prefix: {speed}\n")
            print("| Part | TFLOP | GB moved | Launches | ms |\n|---|---|---|---|---|")
            for kind, cost in sorted(costs.items(), key=lambda item: item[1].seconds):
                figures = f"{cost.flops / 1e12:,.1f} | {cost.bytes / 1e9:,.1f} | {cost.launches:,}"
                print(f"| {kind} | {figures} | {cost.seconds * 1e3:,.0f} |")


if __name__ == "__main__":
    main()
