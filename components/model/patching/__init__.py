"""Every replaced forward. A wrapper module would instead put its own name into every parameter's.

The shortcuts are cheaper ways to the same result, which the start-up probe checks with everything else.
Each `fuse` replaces the forward of a module that it recognises by what it computes, and leaves any other alone.
RMSNorm, RoPE and SwiGLU each have a formula, which a GPU compiles, and a form in few passes for the CPU.
"""

from torch import nn

from meshtune.components.model.patching import experts, linear, lora, rms_norm, rope, swiglu, tower
from meshtune.components.model.patching.last_block import last_mlp, run_on_predicting_tokens
from meshtune.components.model.structure import fused_experts
from meshtune.components.model.tower import tower_parts


def take_shortcuts(model: nn.Module, compiled: bool) -> None:
    mlp = last_mlp(model)
    of_tower = {module for part in tower_parts(model).values() for module in part.modules()}
    for module in model.modules():
        if not compiled:
            linear.fuse(module)
        if module in of_tower:
            tower.fuse(module)
            continue
        lora.fuse(module)
        for shortcut in (rms_norm, rope, swiglu):
            shortcut.fuse(module, compiled)
    for layer in fused_experts(model).values():
        experts.fuse(layer)
    if mlp is not None:
        run_on_predicting_tokens(mlp)
