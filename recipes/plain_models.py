"""Setting up the plain reference's models for `verify`: stock transformers and peft, from what a run started with."""

import copy
import logging
from typing import Any, NamedTuple

import torch
from transformers.pytorch_utils import Conv1D

from meshtune.components.config.quantization import EXACT_FP8_RECIPE, QatConfig
from meshtune.components.config.schema import PeftConfig
from meshtune.components.errors import first_line
from meshtune.components.model.build import build_empty
from meshtune.components.model.patching.rounding import Rounding
from meshtune.components.model.source import ModelSource
from meshtune.components.model.tower import tower_parts
from meshtune.components.model.weights import base_as_trained, base_packings
from meshtune.recipes import reference_rounding
from meshtune.recipes.reference import PlainModel

logger = logging.getLogger(__name__)

# Double quantization moves a tensor by under 1%, and blocks in the wrong places by 7%.
QUANTIZATION_TOLERANCE = 2e-2


class Plain(NamedTuple):
    model: PlainModel
    quantization_errors: dict[str, float]
    """How far the run's quantized or dequantized weights are from the reference's own. It then takes them over."""


def plain_model(source: ModelSource, device: torch.device, peft: PeftConfig | None = None) -> Plain:
    model, is_stock = _base_model(source, device)
    errors = {}
    if source.weights and ((packed := base_packings(source, peft)) or source.stored_as):
        for name, ours in base_as_trained(source, peft):
            theirs = model.tensor(name).detach()
            if is_stock and name not in model.missing and theirs.is_floating_point():
                turn = torch.t if name in packed and packed[name].is_transposed else lambda same: same
                expected = turn(reference_rounding.in_nf4(turn(theirs))) if name in packed else theirs
                errors[name] = model.norm([ours.to(device) - expected]) / (model.norm([expected]) or 1)
            theirs.copy_(ours)
    if source.new_rows:
        model.add_tokens(source.new_rows)
    if source.adapter:
        model.load_adapter(str(source.adapter.home.folder), peft is not None, source.is_untied)
    elif peft:
        keys = peft.model_dump(mode="json", exclude={"train_unseen_tokens"})
        model.add_adapters(**keys.pop("others", {}), **keys)
    if processor := source.images:

        def processed(ids: Any, images: Any) -> dict[str, Any]:  # A copy of the model shares a function.
            shown = processor.without_strays(ids, images)
            return processor.inputs(shown, images) | {"input_ids": torch.tensor(shown)[None]}

        model.processed = processed
        for part in tower_parts(model.model).values():
            part.eval()
    if source.rounding:
        layers = Rounding(model.model, source.rounding, device).layers
        if isinstance(qat := source.rounding, QatConfig):
            reference_rounding.use_qat(model.model, layers, qat.quantizer_type, qat.groupsize)
            reference_rounding.switch_qat(model.model, not qat.fake_quant_after_n_steps)
        else:
            reference_rounding.use_fp8(model.model, layers, EXACT_FP8_RECIPE)
    return Plain(model, errors)


def _base_model(source: ModelSource, device: torch.device) -> tuple[PlainModel, bool]:
    """With it, whether transformers has loaded its weights."""
    config, options = source.without_adapter().without_new_rows().config, (source.trust_remote_code, device)
    if source.stored_as is None:
        return PlainModel(source.auto_class, config, source.weights, *options), True
    as_stored = copy.deepcopy(config)
    as_stored.quantization_config = source.stored_as.settings | {"dequantize": True}
    try:
        model = PlainModel(source.auto_class, as_stored, source.weights, *options)
        if source.stored_as.method == "bitsandbytes" and any(
            type(one) is Conv1D for one in build_empty(source).modules()
        ):
            raise TypeError("it turns the weights of GPT-2's layers around.")
        return model, True
    except Exception as error:  # It may lack a package or a kernel, and it cannot read a partial block of FP8.
        logger.warning(
            "How '%s' is dequantized goes unchecked, because transformers cannot do it here: %s",
            *(source.name, first_line(error)),
        )
    return PlainModel(source.auto_class, config, None, *options), False
