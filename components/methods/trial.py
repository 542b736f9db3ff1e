"""Trying a method's loss on made-up scores, so that a fault in the user's own shows before any weight is loaded."""

import logging
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from meshtune.components.config.method import MethodConfig
from meshtune.components.data.sample import Sample
from meshtune.components.errors import UserError, first_line
from meshtune.components.methods import method_class

logger = logging.getLogger(__name__)


def try_loss(config: MethodConfig, batches: Iterable[list[Sample]], max_length: int) -> None:
    method, has_gradient = method_class(config)(config, _made_up, _made_up, max_length), False
    for samples, _, loss, *_ in map(method, batches):
        if loss is None:
            return
        scores = [(1.1 * score).requires_grad_() for score in _made_up(samples)]
        first, second = (loss(samples, scores)["loss"] for _ in range(2))
        if not torch.allclose(first, second, rtol=1e-9, equal_nan=True):
            raise UserError("method.loss: two calls gave two results, so ranks would disagree. Leave out random draws.")
        try:
            if first.requires_grad:
                first.backward()
                has_gradient = True
        except RuntimeError as error:
            raise UserError(f"method.loss: its result cannot be differentiated: {first_line(error)}") from None
    if not has_gradient:
        logger.warning("method.loss gave no gradient on made-up log-probabilities, so it may train nothing.")


def _made_up(samples: Sequence[Sample]) -> list[Tensor]:
    return [torch.linspace(-6, -0.1, sample.num_label_tokens, dtype=torch.float64) for sample in samples]
