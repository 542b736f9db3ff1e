"""Choosing the fastest way to run a model that gives what its own forward gives, by trying them on a small copy."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from meshtune.components.config.schema import PeftConfig
from meshtune.components.data.batching.micro_batch import MicroBatch
from meshtune.components.device.kernels import compiles_kernels
from meshtune.components.engine.miniature import Gradients, Miniature, gradients_of, quietly
from meshtune.components.errors import UserError, first_line
from meshtune.components.model.attention import FLAT_ATTENTION
from meshtune.components.model.balance import WAY_OUT, coefficient
from meshtune.components.model.language_model import ForwardPath, LanguageModel, build_model
from meshtune.components.model.patching.stages import BlockOutputs
from meshtune.components.model.settings import attention_dropout, rope_depends_on_length, setting
from meshtune.components.model.source import ModelSource
from meshtune.components.model.structure import UnsupportedModelError, blocks, set_tensor
from meshtune.components.parallel.packed import hold_packed

logger = logging.getLogger(__name__)

_BYTES_PER_LOGIT = 20  # The logits, their fp32 copy, its exponential and their gradients.


class Probe:
    def __init__(
        self, source: ModelSource, device: torch.device, divisor: int = 1, peft: PeftConfig | None = None
    ) -> None:
        self._source, self._device, self._peft = source, device, peft
        self._miniature: Miniature | None = None
        try:
            self._miniature = Miniature(source, device, divisor, peft)
        except UnsupportedModelError as error:
            self._why_no_miniature = str(error)
            if source.images and source.processor_options:
                with suppress(UnsupportedModelError):
                    Miniature(replace(source, processor_options={}, images=None).for_images(), device, divisor, peft)
                    raise UserError(
                        "model.processor: the model cannot take the images that these settings make "
                        f"({', '.join(source.processor_options)}). Leave them out, or choose other values."
                    ) from None
            if coefficient(source.config):
                raise UserError(f"model: the balance loss cannot be checked, because {error}. {WAY_OUT}") from None

    @property
    def draws(self) -> list[str]:
        """The random functions that change the model's result even with all its dropout settings at 0."""
        return self._miniature.draws if self._miniature else []

    @property
    def tower_rows(self) -> dict[str, float]:
        """For `meshtune plan`. It takes a pass."""
        return self._miniature.tower_rows() if self._miniature else {}

    def checked_model(self, path: ForwardPath) -> LanguageModel:
        """The data may never reach parts such as a vision tower. They are frozen, because they would only decay."""
        model = build_model(self._source, path, self._peft, self._device)
        self.freeze_unused(model)
        return model

    def choose_path(self, longest: int, dtype: torch.dtype = torch.float32) -> ForwardPath:
        """The fastest exact path for samples of up to `longest` tokens. Warns of what is lost, and why."""
        path = self._exact_path(longest)
        compiled = compiles_kernels(self._device, dtype)
        if self._device.type == "cuda" and not compiled:
            logger.warning("fp32 uses no tensor cores and no compiled kernels, so it is many times slower than bf16.")
        elif compiled and path.flat and (dropout := attention_dropout(self._source.config)):
            logger.warning(
                "With %s, attention runs one segment at a time. On short samples, that is several times slower.",
                dropout,
            )
        return replace(path, compiled=compiled)

    def _exact_path(self, longest: int) -> ForwardPath:
        reason: str | None = f"the model's RoPE changes for samples as long as {longest} tokens"
        length_matters = rope_depends_on_length(self._source.config, longest)
        if not length_matters and not (reason := self.mismatch(ForwardPath())):
            logger.info("Fast path: checked against the model's own forward.")
            return ForwardPath()

        plain = ForwardPath("eager", shortcuts=False)
        if of_head := self.mismatch(plain):
            logger.warning(
                "Plain path for the loss, which takes about %.1f GiB for each 1,000 tokens of a micro-batch: the model "
                "computes its full logits, because %s.",
                _BYTES_PER_LOGIT * 1000 * self._source.vocab_size / 2**30,
                of_head,
            )
            plain = replace(plain, fused_head=False)
            if coefficient(self._source.config) and (of_balance := self.mismatch(plain)):
                raise UserError(f"model: the balance loss would not be exact: {of_balance}. {WAY_OUT}")
        flat, of_shortcuts = replace(plain, attention=FLAT_ATTENTION), reason
        if not length_matters and not (reason := self.mismatch(flat)):
            logger.warning(
                "Fast path for attention. Everything else in the model runs as it is written, because %s. That costs "
                "up to a fifth of the speed.",
                of_shortcuts,
            )
            return flat
        fused = replace(plain, attention="sdpa")
        # SDPA draws its own masks, which cannot be keyed.
        path = plain if attention_dropout(self._source.config) or self.mismatch(fused) else fused
        logger.warning(
            "Plain path for attention, which shares no prefix and is several times slower on short samples%s: samples "
            "run one at a time, because %s.",
            ", and whose memory grows with the square of the length" if path is plain else "",
            reason,
        )
        return path

    def mismatch(
        self,
        path: ForwardPath,
        prepare: Callable[[LanguageModel], Callable[[MicroBatch], Tensor]] = lambda model: model,
        collect: Callable[[LanguageModel, Tensor], tuple[Tensor, Gradients]] | None = None,
    ) -> str | None:
        """Why the model cannot be run this way, or None if it can.

        A parallel layout is tried by `prepare`, which applies it and returns the forward to call, and by `collect`.
        """
        if self._miniature is None:
            return self._why_no_miniature
        try:
            with quietly():
                model = self._miniature.build(path)
                loss = torch.stack(list(map(prepare(model), self._miniature.micro_batches(path)))).sum()
                loss.backward()
        except UnsupportedModelError as error:
            return str(error)
        except Exception as error:  # Model code that is run in a way it was not written for may raise anything.
            return f"a small copy of the model fails that way ({type(error).__name__}: {first_line(error)})"
        loss, gradients = collect(model, loss.detach()) if collect else (loss, gradients_of(model.model))
        difference = self._miniature.difference(loss.item(), gradients)
        return difference and f"on a small copy of the model, run that way, {difference}"

    def check_packing(self, path: ForwardPath) -> None:
        """A model may read a layer's weight from outside of its block, and would then take the bytes for numbers."""

        def packed(model: LanguageModel) -> LanguageModel:
            weights = dict(model.model.named_parameters())
            for name, packing in hold_packed(model, torch.float32, recomputed=False).items():
                set_tensor(model.model, name, nn.Parameter(packing.pack(weights[name], self._device), False))
            return model

        if self._miniature and (reason := self.mismatch(path, packed)):
            raise UserError(f"Weights in NF4 would not be exact: {reason}. Set quantization=null.")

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
        if self._miniature is None:
            return
        in_blocks = {parameter for block in blocks(model.model).values() for parameter in block.parameters()}
        unused = [
            (name, parameter)
            for name, parameter in model.model.named_parameters()
            if parameter.requires_grad and parameter not in in_blocks and name in self._miniature.unused
        ]
        for _, parameter in unused:
            parameter.requires_grad_(False)
        if unused:
            logger.info(
                "Frozen, because the data does not reach them: %d weights, such as %s.", len(unused), unused[0][0]
            )
