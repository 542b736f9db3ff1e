"""A narrow, random-weight copy of a model, on which a way of running it can be tried in about a second."""

import copy
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum, auto

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from meshtune.components.config.schema import PeftConfig
from meshtune.components.data.micro_batch import MicroBatch
from meshtune.components.data.sample import IGNORE_INDEX, Sample
from meshtune.components.data.split import BatchSplitter
from meshtune.components.errors import UserError, first_line
from meshtune.components.model.language_model import ForwardPath, LanguageModel
from meshtune.components.model.lora import add_adapters
from meshtune.components.model.settings import setting, settings, without_dropout
from meshtune.components.model.source import ModelSource
from meshtune.components.model.structure import UnsupportedModelError

# Rounding stays far below this through a hundred layers, and a real difference far above.
TOLERANCE = 1e-3
_MAX_PARAMETERS = 200_000_000
_WIDTHS = re.compile(r"intermediate_size|ffn_dim|ffn_hidden_size|n_inner|^d_?ff$|lora_rank|d_state|state_size")
_REACHES = re.compile(r"window(_size)?$|chunk_size$|index_topk|floor_scale")
_LENGTHS = (19, 16, 7, 11)


class _Level(Enum):
    """How much shrinks beside the MLPs, from the most to the least. A model gets the first that it runs with."""

    HEAD_SIZE = auto()
    HEAD_COUNT = auto()
    HIDDEN_SIZE = auto()
    NOTHING = auto()


class Miniature:
    """Has all the model's layers under their real names. Its own forward, on each sample alone, is the truth."""

    def __init__(self, source: ModelSource, device: torch.device, divisor: int, peft: PeftConfig | None) -> None:
        """Its widths and head counts are multiples of `divisor`, so that it can be sharded that many ways."""
        self.device = device
        self._peft = peft and peft.model_copy(update={"dropout": 0})
        self.samples = _samples(source.vocab_size)
        failure = f"it would have over {_MAX_PARAMETERS:,} parameters"
        for level in _Level:
            try:
                with quietly():
                    self.source = replace(source, config=_shrunk(source.config, level, divisor))
                    if self._parameter_count() <= _MAX_PARAMETERS:
                        self._run_own_forward()
                        return
            except UserError:
                raise
            except Exception as error:  # A model may need sizes that fit together in ways that we cannot see.
                failure = first_line(error)
        raise UnsupportedModelError(f"no small copy of the model could be built to check it on: {failure}")

    def build(self, path: ForwardPath) -> LanguageModel:
        model = self._model(path.attention)
        model.load_state_dict(self._weights)
        return LanguageModel(model, path, self.device)

    def micro_batches(self, path: ForwardPath) -> list[MicroBatch]:
        return BatchSplitter(flat=path.flat).split(self.samples)[0]

    def difference(self, loss: float, gradients: dict[str, Tensor]) -> str | None:
        """How a result differs from that of the model's own forward, if it does."""
        if not math.isclose(loss, self._loss, rel_tol=TOLERANCE):
            return f"the loss is off by {abs(loss / self._loss - 1):.0e}"
        floor = 1e-2 * float(torch.stack([grad.abs().max() for grad in self.gradients.values()]).median())
        for name, expected in self.gradients.items():
            found = gradients.get(name, torch.zeros_like(expected)).reshape(expected.shape)
            error = float((found - expected).abs().max()) / max(float(expected.abs().max()), floor)
            if not error <= TOLERANCE:
                return f"the gradient of {name} is off by {error:.0e}"
        return None

    def _parameter_count(self) -> int:
        with torch.device("meta"):
            return self._stock_model("eager").num_parameters()

    def _model(self, attention: str) -> PreTrainedModel:
        model = self._stock_model(attention)
        add_adapters(model, self._peft)
        return model.to(self.device).train()

    def _stock_model(self, attention: str) -> PreTrainedModel:
        return AutoModelForCausalLM.from_config(
            copy.deepcopy(self.source.config),
            dtype=torch.float32,
            attn_implementation=attention,
            trust_remote_code=self.source.trust_remote_code,
        )

    def _run_own_forward(self) -> None:
        model = self._model("eager")
        _roughen(model)
        self._weights = model.state_dict()
        losses = []
        for sample in self.samples:
            input_ids, labels = (torch.tensor(array, device=self.device) for array in (sample.input_ids, sample.labels))
            logits = model(input_ids=input_ids[None], use_cache=False).logits
            losses.append(cross_entropy(logits[0, :-1].float(), labels[1:], reduction="sum"))
        loss = torch.stack(losses).sum()
        loss.backward()
        self._loss = loss.item()
        self.gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


@contextmanager
def quietly() -> Iterator[None]:
    """A trial leaves no warnings about a model that the user never asked for, and draws the same on every rank."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _samples(vocab_size: int) -> list[Sample]:
    """Unequal lengths, a shared prefix, and unlabelled prompts."""
    generator = np.random.default_rng(0)
    tokens = [generator.integers(0, vocab_size, length) for length in _LENGTHS]
    tokens[1][:6] = tokens[0][:6]
    return [Sample(ids, np.where(np.arange(len(ids)) < 3, IGNORE_INDEX, ids)) for ids in tokens]


def _shrunk(config: PreTrainedConfig, level: _Level, divisor: int) -> PreTrainedConfig:
    config = without_dropout(config)
    width = math.lcm(32, divisor)
    for owner, name, value in settings(config):
        is_count = type(value) is int and value > 0
        if is_count and _WIDTHS.search(name):
            setattr(owner, name, width)
        elif is_count and name.startswith("hidden_size_per_layer"):
            setattr(owner, name, math.lcm(4, divisor))  # Every layer has an embedding this wide.
        elif is_count and _REACHES.search(name):
            setattr(owner, name, min(value, 4))  # Short enough for the samples to reach past.
        elif value and "softcap" in name:
            setattr(owner, name, 0.5)  # Low enough to bite.
    if level is not _Level.NOTHING:
        for owner in {id(owner): owner for owner, _, _ in settings(config)}.values():
            _narrow(owner, level, divisor)
    return config


def _narrow(config: PreTrainedConfig, level: _Level, divisor: int) -> None:
    heads, hidden_size = setting(config, "num_attention_heads"), setting(config, "hidden_size")
    if not isinstance(hidden_size, int):
        return
    if level is _Level.HIDDEN_SIZE or not isinstance(heads, int):
        config.hidden_size = min(hidden_size, math.lcm(64, divisor))
        return
    # Read directly, so that a model whose layers differ in these fails here and goes on to the next level.
    head_size = getattr(config, "head_dim", None) or hidden_size // heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    if level is _Level.HEAD_SIZE:
        head_size = math.lcm(16, divisor)
    new_key_heads = max(2, divisor)
    config.num_attention_heads = new_key_heads * min(2, heads // key_heads)
    config.hidden_size = config.num_attention_heads * head_size
    for name, value in (("num_key_value_heads", new_key_heads), ("head_dim", head_size)):
        if vars(config).get(name):
            setattr(config, name, value)


@torch.no_grad()
def _roughen(model: nn.Module) -> None:
    """Fresh weights hide faults: attention is nearly uniform, and a gate or bias at zero does nothing."""
    for parameter in model.parameters():
        if parameter.is_floating_point():
            spread = 0.1 if parameter.ndim < 2 else 0.5 * parameter.shape[-1] ** -0.5
            parameter.add_(torch.randn(parameter.shape).to(parameter.device), alpha=spread)
