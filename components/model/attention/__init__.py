"""Causal attention over a flat micro-batch, in which a token sees its own segment and that segment's ancestors.

The kernels give the same result, and none forms a sequence-by-sequence mask. `block_sparse` is the fast one on a GPU.
On the CPU that is `tiles` for short samples and `cascade` for long ones. `segments` takes whatever those do not.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from meshtune.components.model.attention import block_sparse, cascade, segments, tiles
from meshtune.components.model.attention.options import Options
from meshtune.components.model.forward_context import current_context
from meshtune.components.model.structure import UnsupportedModelError

FLAT_ATTENTION = "meshtune_flat"
# Arguments that models pass to every attention function, and that do not change its result.
_INERT = {"position_ids", "use_cache", "cache_position", "output_attentions", "output_hidden_states"}
_INERT |= {"output_router_logits", "return_dict", "logits_to_keep", "deterministic"}


# A compiled block calls this as it is. Traced, it would be compiled anew for every arrangement of segments.
@torch.compiler.disable
def flat_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """An implementation of transformers' `AttentionInterface`. Tensors are [1, heads, tokens, head size]."""
    if attention_mask is not None or is_causal is False:
        raise UnsupportedModelError("the model's attention has a mask of its own")
    if unknown := [name for name, argument in others.items() if argument is not None and name not in _INERT]:
        raise UnsupportedModelError(f"the model's attention takes {', '.join(unknown)}")

    context = current_context()
    options = Options(query.shape[-1] ** -0.5 if scaling is None else scaling, dropout, sliding_window, softcap, s_aux)
    if context.cache is not None and (output := context.cache(query, key, value, options)) is not None:
        return output, None
    if dropout and context.attention_keys:
        options = options._replace(row_keys=context.attention_keys(query.shape[1]))
    elif dropout:  # Outside a run, as in `meshtune plan`.
        options = options._replace(row_keys=torch.randint(2**62, query.shape[1:3], device=query.device))
    key, value = context.gather(key, value)
    if context.block_sparse and not dropout:
        return block_sparse.attend(query, key, value, context, options), None
    if tiles.supports(query, context, options):
        return tiles.attend(query, key, value, context, options), None
    if cascade.supports(query, value, context, options):
        return cascade.attend(query, key, value, context, options), None
    return segments.attend(query, key, value, context, options), None


AttentionInterface.register(FLAT_ATTENTION, flat_attention)
