"""`make gpu-compile`: compile every kernel of the shipped models for an H100, on a machine without a GPU.

It needs a CUDA build of torch, which brings Triton. Nothing is launched, so this shows that a kernel traces, lowers,
compiles and fits the card's shared memory, and not that it is right or fast. It leans on torch's private parts.
"""

import argparse
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._subclasses import FakeTensor
from torch.nn.attention import flex_attention
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.gpu.models import MODELS
from meshtune.components.data.batching.micro_batch import Segment
from meshtune.components.device.kernels import INDUCTOR_OPTIONS, TYPICAL_ROWS, Kernel, of_any_length
from meshtune.components.errors import first_line
from meshtune.components.loss import cross_entropy, divergence
from meshtune.components.loss.lazy_logits import LogitTransform
from meshtune.components.model.attention import block_sparse
from meshtune.components.model.forward_context import ForwardContext
from meshtune.components.model.patching import rms_norm, rope, swiglu
from meshtune.components.model.quantization import packing

H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    gcnArchName="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    multi_processor_count=132,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    shared_memory_per_block_optin=232448,
    shared_memory_per_block=49152,
)
Case = tuple[str, Kernel, int, list[Any]]
"""A name, the kernel, how many of its first arguments are rows, and the arguments."""


def cases(settings: dict[str, Any]) -> Iterator[Case]:
    def rows(*shape: int, dtype: torch.dtype = torch.bfloat16, grad: bool = True) -> Tensor:
        return torch.empty(TYPICAL_ROWS, *shape, dtype=dtype, requires_grad=grad)

    heads, key_heads, size = (settings[key] for key in ("num_attention_heads", "num_key_value_heads", "head_dim"))
    cap, window, kind = settings.get("attn_logit_softcapping"), settings.get("sliding_window"), settings["model_type"]
    tables = block_sparse.mask_tables(ForwardContext([Segment(TYPICAL_ROWS)]), window, torch.device("cpu"))
    for training in (True, False):
        states = [rows(count, size, grad=training) for count in (heads, key_heads, key_heads)]
        sinks = torch.empty(heads, requires_grad=training) if kind == "gpt_oss" else None
        name = "attention" if training else "attention in validation"
        yield name, block_sparse.flex, 3, [*states, sinks, tables, size**-0.5, cap]

    weight = torch.nn.Parameter(torch.empty(settings["hidden_size"], dtype=torch.bfloat16))
    yield "RMSNorm", rms_norm._rms_norm, 1, [rows(len(weight)), weight, 1e-5, int(kind == "gemma2")]
    angles = [rows(size, grad=False), rows(size, grad=False)]
    yield "RoPE", rope._rotated, 4, [rows(heads, size), rows(key_heads, size), *angles]
    inner = [rows(settings["intermediate_size"]) for _ in range(2)]
    yield "activation", swiglu._gated, 2, [*inner, "gelu" if kind == "gemma2" else "silu"]
    packed = [rows(1, dtype=torch.float32, grad=False), rows(32, dtype=torch.uint8, grad=False)]
    yield "NF4", packing._dequantized, 2, [*packed, torch.empty(16), torch.bfloat16]
    logits = [rows(settings["vocab_size"], grad=False), rows(1, dtype=torch.int64, grad=False)]
    transform = [1.0, settings.get("final_logit_softcapping")]
    yield "loss", cross_entropy._log_sums, 2, [*logits, *transform]
    per_row = [rows(1, dtype=torch.float32, grad=False) for _ in range(2)]
    yield "loss's gradient", cross_entropy._gradient, 4, [*logits, *per_row, *transform]
    both = [logits[0], rows(settings["vocab_size"], grad=False)]
    sums, halves = (rows(width, dtype=torch.float32, grad=False) for width in (4, 2))
    formula = divergence._Formula(divergence.Divergence("jsd", 0.5, 2.0, 0.5), *[LogitTransform(*transform)] * 2)
    yield "divergence's normalisers", divergence._log_sums, 3, [*both, logits[1], formula]
    yield "divergence", divergence._halves, 3, [*both, sums, formula]
    yield "divergence's gradient", divergence._gradient, 6, [*both, logits[1], per_row[0], sums, halves, formula]


class LoweredError(Exception):
    """Ends the call before it would launch anything."""


def _constant(value: Any, *_: Any, **__: Any) -> Any:
    return value


@contextmanager
def pretending_an_h100() -> Iterator[None]:
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor.runtime import triton_helpers

    with ExitStack() as stack:
        for owner, name, value in [
            (torch.cuda, "get_device_properties", H100),
            (torch.cuda, "get_device_capability", (9, 0)),
            (torch.cuda, "current_device", 0),
            (torch.cuda, "_exchange_device", 0),
            (torch.cuda, "_maybe_exchange_device", 0),
            (torch.cuda, "_lazy_init", None),
            (CudaInterface, "get_device_properties", H100),
            (CudaInterface, "is_available", True),
            (CudaInterface, "is_bf16_supported", True),
            (CudaInterface, "get_compute_capability", 90),
            (CudaInterface.Worker, "get_device_properties", H100),
            (flex_attention, "_validate_device", None),
            (triton_helpers, "set_driver_to_gpu", None),
            (torch.utils._triton, "triton_hash_with_backend", "sm_90"),
        ]:
            stack.enter_context(patch.object(owner, name, partial(_constant, value)))
        stack.enter_context(torch._inductor.config.patch(force_disable_caches=True, compile_threads=1))
        stack.enter_context(torch._functorch.config.patch(force_non_lazy_backward_lowering=True))
        yield


def moved(graph: torch.fx.GraphModule, inputs: list[Any], training: bool) -> tuple[torch.fx.GraphModule, list[Any]]:
    """To the card. Autograd needs a driver even for fake tensors there, so the passes are traced on the CPU."""
    card, values = torch.device("cuda", 0), list(inputs)
    for module in graph.modules():
        for node in module.graph.nodes:
            node.args, node.kwargs = tree_map_only(torch.device, lambda _: card, (node.args, node.kwargs))
            if node.target is torch.ops.higher_order.flex_attention and training:  # The CPU's kernel has none.
                node.update_arg(6, dict(node.args[6]) | {"OUTPUT_LOGSUMEXP": True})
            values.append(node.meta.get("val"))
        module.recompile()
    for value in tree_leaves(values):
        if isinstance(value, FakeTensor):
            value.fake_device = card
    return graph, inputs


def check_serves_all_lengths(shapes: Any) -> None:
    """Inductor may make a kernel's choice depend on the length. Only the limit of 32-bit indices is to be expected."""
    for guard in shapes.guards:
        for factor in (1 / 8, 64):
            lengths = {symbol: int(factor * shapes.size_hint(symbol)) for symbol in guard.expr.free_symbols}
            if not guard.expr.subs(lengths) and str(2**31 - 1) not in str(guard.expr):
                raise RuntimeError(f"it would be compiled again unless {guard.expr}")


def triton_sources(kernel: Kernel, row_count: int, arguments: list[Any]) -> dict[str, str]:
    """What Inductor makes of the forward and backward pass, with the lengths left open as the trial leaves them."""
    sources: dict[str, str] = {}
    training = arguments[0].requires_grad

    def lower(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        def on_the_card(graph: torch.fx.GraphModule, inputs: list[Any], **options: Any) -> Any:
            return compile_fx_inner(*moved(graph, inputs, training), **options)

        compile_fx(graph, inputs, on_the_card, INDUCTOR_OPTIONS)
        check_serves_all_lengths(torch._guards.TracingContext.get().fake_mode.shape_env)
        raise LoweredError

    for tensor in arguments[:row_count]:
        of_any_length(tensor, 0)
    for table in (table for given in arguments if isinstance(given, dict) for table in given.values()):
        of_any_length(table, *range(table.ndim))
    keep = patch.object(AsyncCompile, "triton", lambda _, name, source, **__: sources.update({name: source}))
    with keep, torch.set_grad_enabled(training):
        try:
            kernel.compile(lower)(*arguments)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            if not isinstance(error.inner_exception, LoweredError):
                raise error.inner_exception from None
    return sources


def shared_memory(name: str, source: str) -> int:
    """Compiles the kernel to a binary, at each setting that the card would choose from, and gives the least need."""
    tuner = getattr(PyCodeCache.load(source), name)
    with torch._inductor.config.patch(use_static_triton_launcher=False):
        return min(tuner._precompile_config(config).kernel.metadata.shared for config in tuner.configs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    if torch.version.cuda is None:
        parser.error(f"{sys.executable} has a torch without CUDA. `make gpu-compile` installs one with it.")
    warnings.filterwarnings("ignore", "dynamo_pgo force disabled")
    failures = 0
    print(f"torch {torch.__version__}, sm_90, {H100.shared_memory_per_block_optin:,} bytes of shared memory\n")
    print("| Model | Kernel | Triton kernels | Most shared memory | Seconds | Result |\n|---|---|---|---|---|---|")
    with pretending_an_h100():
        for model in parser.parse_args().models:
            for name, *case in cases(MODELS[model]):
                started, needs, result = time.monotonic(), [0], "ok"
                try:
                    needs = [shared_memory(*source) for source in triton_sources(*case).items()]
                    if max(needs) > H100.shared_memory_per_block_optin:
                        result = "too much shared memory"
                except Exception as error:
                    result = f"{type(error).__name__}: {first_line(error)}"
                failures += result != "ok"
                seconds = time.monotonic() - started
                print(f"| {model} | {name} | {len(needs)} | {max(needs):,} | {seconds:.0f} | {result} |", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
