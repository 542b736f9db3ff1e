"""How the tensors in a model's files map to those that it computes with, going by their names and dtypes."""

import logging
import re
from collections.abc import Collection, Iterable, Mapping
from types import SimpleNamespace

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from meshtune.components.errors import UserError
from meshtune.components.model.structure import kind_of

logger = logging.getLogger(__name__)

# What quantizers store beside a weight, or in its place. Without it, the weight's values mean something else.
_OF_A_QUANTIZER = re.compile(
    r"weight_(scale|zero_point|packed)|[._](scales|scale_inv|qweight|qzeros|SCB|absmax)$|quant_state"
)
_NAMES_SHOWN = 5


def check_stored_keys(model: PreTrainedModel, quantized: Mapping[str, str | None], home: str) -> None:
    """`quantized` has every stored key, with its dtype unless that is a float of 16 bits or more."""
    tensors, (renamings, converters) = model.state_dict(), _conversions(model)
    unused = {}
    for key, dtype in quantized.items():
        name, _ = rename_source_key(key, renamings, converters, model.base_model_prefix, tensors)
        tensor = tensors.get(name, tensors.get(key))
        if tensor is None:
            unused[name] = key
        elif dtype and tensor.is_floating_point() and tensor.is_meta:  # Buffers, such as masks, are not on meta.
            raise _refusal(home, f"{key} is stored as {dtype}")

    report = SimpleNamespace(missing_keys=set(), unexpected_keys=set(unused))
    model._adjust_missing_and_unexpected_keys(report)  # This takes out those that the model's class declares unneeded.
    surprising = {unused[name] for name in report.unexpected_keys}
    if telling := sorted(filter(_OF_A_QUANTIZER.search, surprising)):
        raise _refusal(home, f"it has {telling[0]}")
    if surprising:
        logger.warning(
            "'%s' has %s. The model that its config describes does not use them, so training and the export leave "
            "them out.",
            home,
            _listed(surprising),
        )
    if declared := set(unused.values()) - surprising:
        logger.info("'%s' has %s, which transformers never loads. The export leaves them out.", home, _listed(declared))


def renamed_keys(model: PreTrainedModel, keys: Iterable[str]) -> dict[str, str]:
    """The stored key of each tensor that loading only renames. transformers cannot undo every renaming by itself."""
    tensors, conversions = model.state_dict(), _conversions(model)
    targets = {key: rename_source_key(key, *conversions) for key in keys if key not in tensors}
    return {name: key for key, (name, converter) in targets.items() if converter is None and name in tensors}


def _conversions(model: PreTrainedModel) -> tuple[list[WeightRenaming], list[WeightConverter]]:
    conversions = get_model_conversion_mapping(model)
    renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
    return renamings, [entry for entry in conversions if isinstance(entry, WeightConverter)]


def _refusal(home: str, sign: str) -> UserError:
    return UserError(
        f"model: '{home}' is quantized ({sign}) in a way that its config does not describe, so its weights would be "
        "misread. Use the unquantized model."
    )


def _listed(keys: Collection[str]) -> str:
    kinds = sorted({kind_of(key): key for key in sorted(keys, reverse=True)}.values())
    more = " and others" if len(keys) > len(kinds[:_NAMES_SHOWN]) else ""
    return f"{len(keys)} extra tensor(s) ({', '.join(kinds[:_NAMES_SHOWN])}{more})"
