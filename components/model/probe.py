"""Choosing the fastest way to run a model that gives what its own forward gives, by trying them on a small copy."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from meshtune.components.config.schema import PeftConfig
from meshtune.components.errors import UserError, first_line
from meshtune.components.model.attention import FLAT_ATTENTION, block_sparse
from meshtune.components.model.balance import WAY_OUT, coefficient
from meshtune.components.model.language_model import ForwardPath, LanguageModel
from meshtune.components.model.miniature import Miniature, quietly
from meshtune.components.model.settings import layer_overrides, rope_depends_on_length, setting
from meshtune.components.model.source import ModelSource
from meshtune.components.model.stages import BlockOutputs
from meshtune.components.model.structure import UnsupportedModelError, blocks

logger = logging.getLogger(__name__)

Gradients = dict[str, Tensor]


def local_gradients(model: LanguageModel) -> Gradients:
    return {name: weight.grad for name, weight in model.model.named_parameters() if weight.grad is not None}


class Probe:
    def __init__(
        self, source: ModelSource, device: torch.device, divisor: int = 1, peft: PeftConfig | None = None
    ) -> None:
        self._source, self._device = source, device
        self._miniature: Miniature | None = None
        try:
            self._miniature = Miniature(source, device, divisor, peft)
        except UnsupportedModelError as error:
            self._why_no_miniature = str(error)
            if coefficient(source.config):
                raise UserError(f"model: the balance loss cannot be checked, because {error}. {WAY_OUT}") from None

    def choose_path(self, longest: int, dtype: torch.dtype = torch.float32) -> ForwardPath:
        """The fastest exact path for samples of up to `longest` tokens. Says why, if that is not the default."""
        length_matters = rope_depends_on_length(self._source.config, longest)
        if not length_matters and self.objection(ForwardPath()) is None:
            logger.info("Fast path: checked against the model's own forward.")
            return self._with_kernel(ForwardPath(), dtype)

        plain = ForwardPath("eager", shortcuts=False)
        if reason := self.objection(plain):
            logger.info("Plain path for the loss: the model computes its full logits, because %s.", reason)
            plain = replace(plain, fused_head=False)
            if coefficient(self._source.config) and (reason := self.objection(plain)):
                raise UserError(f"model: the balance loss would not be exact: {reason}. {WAY_OUT}")
        reason = f"the model's RoPE changes for samples as long as {longest} tokens"
        flat = replace(plain, attention=FLAT_ATTENTION)
        if not length_matters and not (reason := self.objection(flat)):
            logger.info("Fast path for attention. Everything else in the model runs as it is written.")
            return self._with_kernel(flat, dtype)
        logger.info("Plain path for attention: samples run one at a time, because %s.", reason)
        fused = replace(plain, attention="sdpa")
        return plain if self.objection(fused) else fused

    def _with_kernel(self, path: ForwardPath, dtype: torch.dtype) -> ForwardPath:
        """The GPU kernel is compiled for a head size and a dtype, so it is tried at the real ones."""
        if self._device.type != "cuda":
            return path
        reason: str | None = "it is only used in bf16"
        config = self._source.config.get_text_config()
        if any("head" in name for values in layer_overrides(config).values() for name in values):
            reason = "the model's layers have heads of different shapes"
        elif dtype == torch.bfloat16:
            heads = setting(config, "num_attention_heads") or 1
            group = max(1, heads // (setting(config, "num_key_value_heads") or heads))
            size = setting(config, "qk_head_dim") or setting(config, "head_dim") or config.hidden_size // heads
            sizes, cap = (size, setting(config, "v_head_dim") or size), setting(config, "attn_logit_softcapping")
            reason = block_sparse.objection(
                (2 * group, 2), sizes, cap, torch.empty(0, dtype=dtype, device=self._device)
            )
        if reason:
            logger.info("Attention runs one segment at a time, without the block-sparse kernel, because %s.", reason)
        return replace(path, block_sparse=reason is None)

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

    def block_outputs(self, path: ForwardPath) -> BlockOutputs:
        if self._miniature is None:
            raise UnsupportedModelError(self._why_no_miniature)
        outputs: dict[Any, Any] = {}
        with quietly(), torch.no_grad():
            model, batch = self._miniature.build(path), self._miniature.micro_batches(path)[0]
            for block in blocks(model.model).values():
                outputs[block] = None
                block.register_forward_hook(lambda block, _, output: outputs.update({block: output}))
            model(batch)
        lengths = tuple(len(output) if isinstance(output, tuple | list) else None for output in outputs.values())
        hidden = [output[0] if length else output for output, length in zip(outputs.values(), lengths, strict=True)]
        hidden_size = setting(model.model.config.get_text_config(), "hidden_size")
        sizes = [states.numel() for states in hidden if isinstance(states, Tensor)]
        if not sizes or not isinstance(hidden_size, int):
            raise UnsupportedModelError("the model has no blocks that hand hidden states on")
        return BlockOutputs(lengths, math.ceil(max(sizes) / (len(batch) * hidden_size)))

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
