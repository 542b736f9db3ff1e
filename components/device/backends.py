"""torch's global choices of arithmetic, which a run makes for itself and then puts back."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from meshtune.components.device import onednn

# Each inherits from those before it while it is "none".
_FP32_SETTINGS = [("generic", "all")] + [
    (backend, operation) for operation in ("all", "matmul", "conv", "rnn") for backend in ("cuda", "mkldnn")
]
# cuDNN's, which torch prefers on recent cards, builds a plan for each new length.
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_CUBLAS_OVERRIDE = "NVIDIA_TF32_OVERRIDE"


def has_bf16() -> bool:
    """Cards before Ampere, such as the T4 and the V100, only emulate it."""
    return torch.cuda.is_bf16_supported(including_emulation=False)


@contextmanager
def own_backends() -> Iterator[None]:
    """Inside, fp32 is true fp32, whatever the environment or the calling program has set. Also a decorator.

    NVIDIA's containers turn TF32 on, whose rounding the start-up checks could not tell from a fault.
    """
    onednn.wanted()  # Later on, the start-up checks would take a mistake in that setting for one in the fast path.
    with ExitStack() as undo:
        _use_true_fp32(undo)
        for device_type in ("cpu", "cuda"):
            undo.callback(torch.set_autocast_enabled, device_type, torch.is_autocast_enabled(device_type))
            torch.set_autocast_enabled(device_type, False)
        undo.enter_context(sdpa_kernel(_SDPA_BACKENDS))
        yield


def _use_true_fp32(undo: ExitStack) -> None:
    if os.environ.get(_CUBLAS_OVERRIDE) == "1":
        undo.callback(os.environ.__setitem__, _CUBLAS_OVERRIDE, os.environ.pop(_CUBLAS_OVERRIDE))
    for setting in _FP32_SETTINGS:
        # Read once those above it are cleared, so that an inherited value is not put back as its own.
        undo.callback(torch._C._set_fp32_precision_setter, *setting, torch._C._get_fp32_precision_getter(*setting))
        torch._C._set_fp32_precision_setter(*setting, "none")
    # The older switches are stored apart, and reading one raises where it disagrees with those.
    undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")
    try:
        cudnn_allowed_tf32 = torch.backends.cudnn.allow_tf32
    except RuntimeError:
        cudnn_allowed_tf32 = True
    undo.callback(setattr, torch.backends.cudnn, "allow_tf32", cudnn_allowed_tf32)
    torch.backends.cudnn.allow_tf32 = False
