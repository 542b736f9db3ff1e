"""No later attention reads the last MLP's output, so it is needed only where the head predicts something."""

from torch import Tensor, nn

from meshtune.components.model.forward_context import current_context
from meshtune.components.model.structure import blocks, takes_one_input

_MLP_NAMES = ("mlp", "feed_forward", "ffn")


def last_mlp(model: nn.Module) -> nn.Module | None:
    for block in list(blocks(model).values())[-1:]:
        for name, module in block.named_children():
            # A router has to see every token, for the balance loss.
            has_experts = any("expert" in key or weight.ndim > 2 for key, weight in module.named_parameters())
            if name in _MLP_NAMES and not has_experts and takes_one_input(module):
                return module
    return None


def run_on_predicting_tokens(mlp: nn.Module) -> None:
    forward = mlp.forward

    def wrapped(hidden_states: Tensor) -> Tensor:
        tokens = current_context().predicting
        if tokens is None:
            return forward(hidden_states)
        output = forward(hidden_states.index_select(-2, tokens))
        return output.new_zeros(*hidden_states.shape[:-1], output.shape[-1]).index_copy(-2, tokens, output)

    mlp.forward = wrapped
