"""A narrow, random-weight copy of a model, on which a way of running it can be tried in about a second."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import PreTrainedModel

from meshtune.components.config.schema import PeftConfig
from meshtune.components.data.batching.micro_batch import MicroBatch
from meshtune.components.data.batching.split import BatchSplitter
from meshtune.components.data.sample import IGNORE_INDEX, Sample
from meshtune.components.engine import image_trials
from meshtune.components.engine.narrowing import Level, narrowed
from meshtune.components.errors import UserError, first_line
from meshtune.components.model.balance import coefficient, trial_loss
from meshtune.components.model.build import allocate, stock_model
from meshtune.components.model.dropout import draws_of
from meshtune.components.model.language_model import ForwardPath, LanguageModel, build_model
from meshtune.components.model.lora import add_adapters
from meshtune.components.model.quantization.layers import as_training_sees, packings
from meshtune.components.model.seeding import seeded
from meshtune.components.model.source import ModelSource
from meshtune.components.model.structure import UnsupportedModelError
from meshtune.components.model.tower import tower_parts
from meshtune.components.model.vision import model_inputs

Gradients = dict[str, Tensor]
# Rounding stays far below this through a hundred layers, and a real difference far above.
TOLERANCE = 1e-3
_MAX_PARAMETERS = 200_000_000
_LENGTHS = (19, 16, 7, 11)


class Miniature:
    """Has all the model's layers under their real names. Its own forward, on each sample alone, is the truth."""

    def __init__(self, source: ModelSource, device: torch.device, divisor: int, peft: PeftConfig | None) -> None:
        """Its widths and head counts are multiples of `divisor`, so that it can be sharded that many ways."""
        self.device = device
        self._peft = peft and peft.without_dropout()
        self.samples = _samples(source.vocab_size)
        if source.images:
            self.samples = image_trials.samples(source, source.images) + self.samples[2:]
            image_trials.refuse_cross_attention(source.config)
        if source.has_scalar_head:
            self.samples = [sample.scored_at_the_end() for sample in self.samples]
        failure = f"it would have over {_MAX_PARAMETERS:,} parameters"
        for level in Level:
            try:
                with quietly():
                    self.source = replace(source, config=narrowed(source.config, level, divisor))
                    with torch.device("meta"):
                        size = stock_model(self.source).num_parameters()
                    if size <= _MAX_PARAMETERS:
                        self._run_own_forward()
                        return
            except UserError:
                raise
            except Exception as error:  # A model may need sizes that fit together in ways that we cannot see.
                failure = first_line(error)
        raise UnsupportedModelError(f"no small copy of the model could be built to check it on: {failure}")

    def build(self, path: ForwardPath) -> LanguageModel:
        model = build_model(self.source, path, self._peft, self.device)
        allocate(model, self.device)
        model.model.load_state_dict(self._weights)
        return model

    def micro_batches(self, path: ForwardPath) -> list[MicroBatch]:
        return BatchSplitter(flat=path.flat, whole_samples=bool(coefficient(self.source.config))).split(self.samples)[0]

    def difference(self, loss: float, gradients: Gradients) -> str | None:
        """How a result differs from that of the model's own forward, if it does."""
        if not math.isclose(loss, self._loss, rel_tol=TOLERANCE, abs_tol=TOLERANCE):
            return f"the loss is off by {abs(loss / self._loss - 1):.0e}"
        floor = 1e-2 * float(torch.stack([grad.abs().max() for grad in self.gradients.values()]).median())
        for name, expected in self.gradients.items():
            found = gradients.get(name, torch.zeros_like(expected)).reshape(expected.shape)
            error = float((found - expected).abs().max()) / max(float(expected.abs().max()), floor, 1e-30)
            if not error <= TOLERANCE:
                return f"the gradient of {name} is off by {error:.0e}"
        return None

    @torch.no_grad()
    def tower_rows(self) -> dict[str, float]:
        """How many rows each linear layer of the tower gets, for each token that stands for an image."""
        if not self.source.images:
            return {}
        with quietly():
            model = self._adapted_model()
            model.load_state_dict(self._weights)
            return image_trials.tower_rows(model, self.samples[0], self._inputs(self.samples[0]))

    def _adapted_model(self) -> PreTrainedModel:
        model = stock_model(self.source)
        add_adapters(model, self._peft)
        model.to(self.device).train()
        for part in tower_parts(model).values() if self.source.images else ():
            part.eval()
        return model

    def _inputs(self, sample: Sample) -> dict[str, Any]:
        inputs = {"input_ids": torch.tensor(sample.input_ids, device=self.device)[None], "use_cache": False}
        if processor := self.source.images:
            inputs |= model_inputs(processor, sample.input_ids, sample.images, torch.float32, self.device)
        return inputs

    def _run_own_forward(self) -> None:
        model = self._adapted_model()
        perturb_weights(model)
        self._weights = model.state_dict()
        held = packings(model, self.source.nf4, self._peft)
        for name, weight in as_training_sees(((name, self._weights[name]) for name in held), held):
            model.get_parameter(name).requires_grad_(False).copy_(weight)
        losses, auxiliary = [], []
        if self.source.has_scalar_head:
            model.config.get_text_config().pad_token_id = None  # So that it scores the last token, whichever it is.
        for sample in self.samples:
            inputs, labels = self._inputs(sample), torch.tensor(sample.labels, device=self.device)
            output = model(**inputs)
            if sample is self.samples[0] and sample.images and not self.source.has_scalar_head:
                image_trials.check_causal(model, inputs, output.logits)
            if self.source.has_scalar_head:
                losses.append(-output.logits.sum())
            else:
                losses.append(cross_entropy(output.logits[0, :-1].float(), labels[1:], reduction="sum"))
            auxiliary.append(trial_loss(output, model.config))
        loss = torch.stack(losses).sum()
        (loss + sum(auxiliary)).backward()
        self._loss = loss.item()
        self.gradients = gradients_of(model)
        self.unused = {name for name, weight in model.named_parameters() if weight.grad is None}
        self.draws = draws_of(lambda: model(**inputs).logits)


def gradients_of(model: nn.Module) -> Gradients:
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


@contextmanager
def quietly() -> Iterator[None]:
    """A trial leaves no warnings about a model that the user never asked for, and draws the same on every rank."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with seeded(0):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _samples(vocab_size: int) -> list[Sample]:
    """Unequal lengths, a shared prefix, and unlabelled prompts."""
    generator = np.random.default_rng(0)
    tokens = [generator.integers(0, vocab_size, length) for length in _LENGTHS]
    tokens[1][:6] = tokens[0][:6]
    return [Sample(ids, np.where(np.arange(len(ids)) < 3, IGNORE_INDEX, ids)) for ids in tokens]


@torch.no_grad()
def perturb_weights(model: nn.Module) -> None:
    """Fresh weights hide faults: attention is nearly uniform, and a gate or bias at zero does nothing."""
    for parameter in model.parameters():
        if parameter.is_floating_point():
            if parameter.ndim < 2:
                # A small scale is one that the model multiplies up. More noise would make it chaotic.
                spread = 0.1 * min(1, float(parameter.abs().max()) or 1)
            else:
                spread = 0.5 * parameter.shape[-1] ** -0.5
            parameter.add_(torch.randn(parameter.shape).to(parameter.device), alpha=spread)
