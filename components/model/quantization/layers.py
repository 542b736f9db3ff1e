"""Which of a model's weights QLoRA holds in NF4."""

import logging
from collections.abc import Iterable, Iterator

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from meshtune.components.config.quantization import QuantizationConfig
from meshtune.components.config.schema import PeftConfig
from meshtune.components.model.lora import is_adapter_weight, is_trained_in_full, stock_name
from meshtune.components.model.quantization import nf4
from meshtune.components.model.quantization.packing import Packing
from meshtune.components.model.structure import EXPERT_MATRICES, fused_experts, output_head, tied_names, unwrapped

logger = logging.getLogger(__name__)


def packings(model: nn.Module, config: QuantizationConfig | None, peft: PeftConfig | None) -> dict[str, Packing]:
    """The linear layers that transformers' `load_in_4bit` takes, and fused experts."""
    if config is None:
        return {}
    # It takes seconds to import.
    from transformers.quantizers.quantizers_utils import should_convert_module

    experts = set(map(unwrapped, fused_experts(model).values())) if config.experts else set()
    ties, head = tied_names(model), output_head(model)
    skipped = [*config.llm_int8_skip_modules, *(getattr(model, "_keep_in_fp32_modules", None) or ())]
    found = {}
    for path, module in model.named_modules():
        is_linear = type(module) in (nn.Linear, Conv1D) and not (head and module is unwrapped(head))
        if (is_linear or module in experts) and should_convert_module(stock_name(path), skipped):
            for name, weight in module.named_parameters(path, recurse=False):
                if name.endswith(("weight", *EXPERT_MATRICES)):
                    found[name] = Packing(weight.shape, config.bnb_4bit_use_double_quant, isinstance(module, Conv1D))
    return {
        name: packing
        for name, packing in found.items()
        if not (is_adapter_weight(name) or name in ties or name in ties.values())
        and not (peft and is_trained_in_full(model, peft, name))
    }


def as_training_sees(weights: Iterable[tuple[str, Tensor]], held: dict[str, Packing]) -> Iterator[tuple[str, Tensor]]:
    for name, weight in weights:
        yield name, held[name].rounded(weight) if name in held else weight


def noting_new_rounding(
    weights: Iterable[tuple[str, Tensor]], held: dict[str, Packing]
) -> Iterator[tuple[str, Tensor]]:
    """For a model that is in NF4 already, and that a run is expected to leave as it is."""
    new = []
    for name, weight in weights:
        if name in held and not nf4.is_rounded(weight.T if held[name].is_transposed else weight):
            new.append(stock_name(name))
        yield name, weight
    if new:
        logger.warning(
            "This run also quantizes weights that the model has not in NF4, such as %s. quantization.experts and "
            "quantization.llm_int8_skip_modules leave weights out.",
            new[0],
        )
