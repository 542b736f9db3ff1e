"""The GPU's kernels, and how a CPU runs them: traced as on a GPU, with the traces run as they are."""

import torch
from torch.nn.attention import flex_attention

from meshtune.components.device import kernels
from meshtune.components.engine import probe
from meshtune.components.loss import cross_entropy, divergence
from meshtune.components.model.attention import block_sparse
from meshtune.components.model.patching import rms_norm, rope, swiglu
from meshtune.components.model.quantization import packing

KERNELS = {
    "attention": block_sparse.flex,
    "norm": rms_norm._rms_norm,
    "rope": rope._rotated,
    "activation": swiglu._gated,
    "log_sums": cross_entropy._log_sums,
    "logits_gradient": cross_entropy._gradient,
}
OF_DISTILLATION = {"normalisers": divergence._log_sums, "halves": divergence._halves, "slopes": divergence._gradient}
EVERY_KERNEL = KERNELS | OF_DISTILLATION | {"nf4": packing._dequantized}
DISTILLING = (KERNELS | OF_DISTILLATION).keys() - {"log_sums", "logits_gradient"}


def compile_on_the_cpu(monkeypatch):
    monkeypatch.setattr(probe, "compiles_kernels", lambda device, dtype: True)
    # Only the CPU's generated kernel lacks a backward pass. The operator's plain definition has one.
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)


def start_afresh(monkeypatch):
    for kernel in EVERY_KERNEL.values():
        monkeypatch.setattr(kernel, "variants", {})
    kernels._warn_once.cache_clear()


def count_calls(monkeypatch):
    """How often each compiled kernel is called from here on. One that has failed its trial never is."""
    calls = dict.fromkeys(EVERY_KERNEL, 0)
    variant = kernels.Kernel.variant

    def counted(kernel, *arguments):
        compiled = variant(kernel, *arguments)
        (name,) = (name for name, known in EVERY_KERNEL.items() if known is kernel)
        calls[name] += compiled is not None
        return compiled

    monkeypatch.setattr(kernels.Kernel, "variant", counted)
    return calls


def graphs_compiled():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def variants_tried():
    return sum(len(kernel.variants) for kernel in EVERY_KERNEL.values())
