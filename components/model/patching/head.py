"""Running a model's own forward without its output head, and learning what it does to the logits."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from meshtune.components.loss.lazy_logits import AddProduct, LazyLogits, LogitTransform
from meshtune.components.model.patching.token_rows import rows_of
from meshtune.components.model.patching.wrappers import replaced
from meshtune.components.model.structure import UnsupportedModelError

_SMALL, _HUGE = 2.0**-12, 2.0**30
_TEST_LOGITS = (_SMALL, _HUGE, 2 * _HUGE, -300.0, -20.0, -1.0, 0.0, 0.3, 4.0, 50.0)


class DeferredHead:
    """Stands in for the head during a forward pass.

    It keeps the head's input and answers with known test values. What the model makes of those shows its logit
    scale and soft cap, whatever its config calls them.
    """

    def __init__(self, head: nn.Module | None, compiled: bool) -> None:
        if type(head) is not nn.Linear:
            raise UnsupportedModelError("the model's output head is not a linear layer")
        self._head, self._compiled = head, compiled
        self._test_logits = torch.tensor(_TEST_LOGITS)[torch.arange(head.out_features) % len(_TEST_LOGITS)]
        self._transform: LogitTransform | None = None
        self.add_weight_gradient: AddProduct | None = None

    def run(self, forward: Callable[[], Any], indices: Tensor) -> LazyLogits:
        """The logits that `forward` would give at `indices`."""
        inputs = []
        self._test_logits = self._test_logits.to(indices.device)

        def stand_in(hidden: Tensor) -> Tensor:
            inputs.append(hidden)
            return self._test_logits.clone()[None, None]

        with replaced(self._head, "forward", stand_in):
            answer = forward().logits
        if len(inputs) != 1:
            raise UnsupportedModelError("the model does not call its output head exactly once")
        if self._transform is None:
            self._transform = _fit(self._test_logits.double(), answer.flatten().double())
        hidden = inputs[0][0].index_select(0, indices)
        head, settings = self._head, (self._transform, self._compiled, self.add_weight_gradient)
        return LazyLogits(hidden, head.weight, head.bias, *settings, rows_of(head))


def output_during(forward: Callable[[], Any], head: nn.Module) -> Tensor:
    """At every token. The model itself would return that of one."""
    outputs: list[Tensor] = []
    with head.register_forward_hook(lambda _module, _args, output: outputs.append(output)):
        forward()
    (output,) = outputs
    return output


def _fit(given: Tensor, answer: Tensor) -> LogitTransform:
    if answer.shape == given.shape and len(given) >= len(_TEST_LOGITS):
        small, huge, huger = answer[:3].tolist()
        cap = huge if huge == huger and abs(small) < huge else None
        scale = (small if cap is None else cap * math.atanh(small / cap)) / _SMALL
        predicted = scale * given if cap is None else cap * (scale * given / cap).tanh()
        if torch.allclose(predicted, answer, rtol=1e-5):
            return LogitTransform(scale, cap)
    raise UnsupportedModelError("the model does more to its logits than scale and cap them")
