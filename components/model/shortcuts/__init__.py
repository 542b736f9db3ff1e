"""Cheaper ways to the same result inside a stock model. The start-up probe checks them with everything else.

Each `fuse` replaces the forward of a module that it recognises by what it computes, and leaves any other alone.
"""

import torch
from torch import nn

from meshtune.components.model.shortcuts import lora, rms_norm, rope, swiglu
from meshtune.components.model.shortcuts.last_block import last_mlp, run_on_predicting_tokens


def take_shortcuts(model: nn.Module, device: torch.device) -> None:
    mlp = last_mlp(model)
    for module in model.modules():
        for shortcut in (lora, rms_norm, rope, swiglu) if device.type == "cpu" else (lora,):
            shortcut.fuse(module)
    if mlp is not None:
        run_on_predicting_tokens(mlp)
