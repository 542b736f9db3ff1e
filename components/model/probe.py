"""Choosing the fastest way to run a model that gives what its own forward gives, by trying them on a small copy."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from meshtune.components.config.schema import PeftConfig
from meshtune.components.errors import first_line
from meshtune.components.model.attention import FLAT_ATTENTION
from meshtune.components.model.language_model import ForwardPath, LanguageModel
from meshtune.components.model.miniature import Miniature, quietly
from meshtune.components.model.settings import rope_depends_on_length
from meshtune.components.model.source import ModelSource
from meshtune.components.model.structure import UnsupportedModelError, blocks

logger = logging.getLogger(__name__)

Gradients = dict[str, Tensor]


def local_gradients(model: LanguageModel) -> Gradients:
    return {name: weight.grad for name, weight in model.model.named_parameters() if weight.grad is not None}


class Probe:
    def __init__(
        self, source: ModelSource, device: torch.device, divisor: int = 1, peft: PeftConfig | None = None
    ) -> None:
        self._source = source
        self._miniature: Miniature | None = None
        try:
            self._miniature = Miniature(source, device, divisor, peft)
        except UnsupportedModelError as error:
            self._why_no_miniature = str(error)

    def choose_path(self, longest: int) -> ForwardPath:
        """The fastest exact path for samples of up to `longest` tokens. Says why, if that is not the default."""
        length_matters = rope_depends_on_length(self._source.config, longest)
        flat_objection: str | None = f"the model's RoPE changes for samples as long as {longest} tokens"
        if not length_matters:
            flat_objection = self.objection(ForwardPath())
        if flat_objection is None:
            logger.info("Fast path: checked against the model's own forward.")
            return ForwardPath()

        if head_objection := self.objection(ForwardPath("eager")):
            logger.info("Plain path for the loss: the model computes its full logits, because %s.", head_objection)
        fused_head = head_objection is None
        if not fused_head and not length_matters:  # The head may have been all that was wrong.
            flat_objection = self.objection(ForwardPath(FLAT_ATTENTION, fused_head))
        if flat_objection is None:
            return ForwardPath(FLAT_ATTENTION, fused_head)
        logger.info("Plain path for attention: samples run one at a time, because %s.", flat_objection)
        return ForwardPath("eager" if self.objection(ForwardPath("sdpa", fused_head)) else "sdpa", fused_head)

    def objection(
        self,
        path: ForwardPath,
        prepare: Callable[[LanguageModel], None] = lambda model: None,
        collect: Callable[[LanguageModel, Tensor], tuple[Tensor, Gradients]] | None = None,
    ) -> str | None:
        """Why the model cannot be run this way, or None if it can.

        A parallel layout is tried by applying it in `prepare`, and by summing and gathering in `collect`.
        """
        if self._miniature is None:
            return self._why_no_miniature
        try:
            with quietly():
                model = self._miniature.build(path)
                prepare(model)
                loss = torch.stack([model(batch) for batch in self._miniature.micro_batches(path)]).sum()
                loss.backward()
        except UnsupportedModelError as error:
            return str(error)
        except Exception as error:  # Model code that is run in a way it was not written for may raise anything.
            return f"a small copy of the model fails that way ({type(error).__name__}: {first_line(error)})"
        loss, gradients = collect(model, loss.detach()) if collect else (loss, local_gradients(model))
        difference = self._miniature.difference(loss.item(), gradients)
        return difference and f"on a small copy of the model, run that way, {difference}"

    def freeze_unused(self, model: LanguageModel) -> None:
        """Text never reaches parts such as a vision tower. Left trainable, they would only decay."""
        if self._miniature is None:
            return
        in_blocks = {parameter for block in blocks(model.model).values() for parameter in block.parameters()}
        unused = [
            (name, parameter)
            for name, parameter in model.model.named_parameters()
            if parameter.requires_grad and parameter not in in_blocks and name not in self._miniature.gradients
        ]
        for _, parameter in unused:
            parameter.requires_grad_(False)
        if unused:
            logger.info("Frozen, because text does not use them: %d weights, such as %s.", len(unused), unused[0][0])
