"""A stored adapter on its base model: merged into it, or set up to train on."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from pydantic import ValidationError
from torch import Size, Tensor
from transformers import PreTrainedModel

from meshtune.components.config.quantization import QuantizationConfig
from meshtune.components.config.schema import PeftConfig
from meshtune.components.config.tree import as_typed
from meshtune.components.errors import UserError, first_line
from meshtune.components.model import lora, token_rows
from meshtune.components.model.adapter import Adapter
from meshtune.components.model.build import build_empty
from meshtune.components.model.patching.token_rows import rows_of
from meshtune.components.model.source import ModelSource
from meshtune.components.model.structure import SCALAR_HEAD, head_name, stored_tensors, tied_names
from meshtune.components.model.token_rows import MERGE_ELSEWHERE

logger = logging.getLogger(__name__)

_OUR_NAMES = {"r": "dim", "lora_alpha": "alpha"}
_MODULE_LISTS = ("target_modules", "target_parameters", "exclude_modules", "modules_to_save", "moe_rank_scaling")
_ONLY_FOR_MERGING = {"bias": "none", "ensure_weight_tying": False}
_MERGE_INSTEAD = "Leave peft out, which merges it and trains all weights."


def continued(asked: PeftConfig, source: ModelSource, adapter: Adapter) -> lora.StoredLora:
    """The adapter's own structure. A key of `asked` has to agree with it, unless it has its default value.

    Whether a key was written cannot decide, because `peft=lora` and every saved config write the defaults.
    """
    for key, plain in _ONLY_FOR_MERGING.items():
        if (value := adapter.settings.get(key, plain)) != plain:
            raise UserError(f"peft: {adapter} has {key}={value}, so it cannot train on. {_MERGE_INSTEAD}")
    own = _structure(adapter, source).model_copy(update=asked.model_dump(include={"dropout", "train_unseen_tokens"}))
    model = _adapted(source, own)
    _stored(model, source, adapter)
    for key, value in asked.model_dump(include=set(PeftConfig.model_fields), exclude_defaults=True).items():
        if value == getattr(own, key):
            continue
        if key in _MODULE_LISTS:  # peft spells these out when it saves, so they go by the modules that they select.
            others = {name: setting for name, setting in own.others.items() if name != key}
            if _trained(_adapted(source, own.model_copy(update={key: value, "others": others}))) == _trained(model):
                continue
        raise UserError(
            f"peft.{key} is {as_typed(value)}, but {adapter} trains on with the structure that it has. Set "
            f"peft.{key}={as_typed(getattr(own, key))}, or leave the key out. For a new adapter, `meshtune export "
            "--merge` this one first."
        )
    logger.info("Training on with %s and its own structure: rank %d, alpha %g.", adapter, own.dim, own.alpha)
    return own


def continued_rounding(asked: QuantizationConfig, own: QuantizationConfig, adapter: Adapter) -> QuantizationConfig:
    """The adapter's `own`, by the same rule. The next adapter can name only one rounding of its base model's files."""
    for key, value in asked.model_dump(exclude={"load_in_4bit", "reference_in_4bit"}, exclude_defaults=True).items():
        if value != getattr(own, key):
            raise UserError(
                f"quantization.{key} is {as_typed(value)}, but {adapter} trains on with the rounded weights that it "
                f"was trained on. Set quantization.{key}={as_typed(getattr(own, key))}, or leave the key out. For "
                "another quantization, `meshtune export --merge` it first."
            )
    return own.model_copy(update={"reference_in_4bit": asked.reference_in_4bit})


def without_merging(source: ModelSource) -> lora.StoredLora | None:
    """The `peft` section under which a frozen model keeps its adapter apart."""
    return _structure(source.adapter, source) if source.adapter else None


def with_stored_adapter(
    base_weights: Iterable[tuple[str, Tensor]], source: ModelSource, adapter: Adapter, merge: bool
) -> Iterator[tuple[str, Tensor]]:
    """Under the stock model's names. Unmerged, the adapter's own weights come last, under the adapted model's."""
    structure = _structure(adapter, source)
    model = _adapted(source, structure)
    stored, ties = _stored(model, source, adapter), tied_names(build_empty(source.without_adapter()))
    # peft also stores weights that it did not train in full. It loads those in place, and so into both of a tied pair.
    copies = {
        ties.get(lora.stock_name(name), lora.stock_name(name)): stored.pop(name)
        for name in list(stored)
        if not lora.is_adapter_weight(name) and not lora.is_trained_in_full(model, structure, name)
    }
    if f"{SCALAR_HEAD}.weight" in stored:
        logger.info("The scalar head of %s replaces the base model's, or the one that is drawn.", adapter)
    own_names = lora.names_by_stock_name(model, ties)

    def unmerged() -> Iterator[tuple[str, Tensor]]:
        for stock, tensor in base_weights:
            if stock in copies and not merge and _differs(model, stock, copies[stock], tensor):
                raise UserError(
                    f"peft: {adapter} holds other values for the frozen {stock} than its base model, and the next "
                    f"adapter would lose them. {_MERGE_INSTEAD}"
                )
            yield from ((name, stored.get(name, copies.get(stock, tensor))) for name in own_names[stock])

    factors = {name: tensor for name, tensor in stored.items() if lora.is_adapter_weight(name)}
    if merge:
        yield from _merged(model, unmerged(), factors)
    else:
        yield from ((lora.stock_name(name), tensor) for name, tensor in unmerged())
        yield from factors.items()


def _differs(model: PreTrainedModel, name: str, copy: Tensor, tensor: Tensor) -> bool:
    """Rows that the adapter replaces do not count."""
    differs = copy != tensor.to(copy.dtype)
    if name.endswith(".weight") and (rows := rows_of(model.get_submodule(name.removesuffix(".weight")))):
        differs[rows.tokens] = False
    return bool(differs.any())


def _merged(
    model: PreTrainedModel, weights: Iterable[tuple[str, Tensor]], factors: dict[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """Each adapted module's weights are held until all of them have come."""
    members = defaultdict(set)
    for name, _ in stored_tensors(model):
        members[_outermost(name)].add(name)
    waiting: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in factors.items():
        waiting[_outermost(name)][name] = tensor
    for name, tensor in weights:
        if (module := _outermost(name)) not in waiting:
            yield name, tensor
            continue
        waiting[module][name] = tensor
        if waiting[module].keys() == members[module]:
            yield from lora.merged(model, waiting.pop(module)).items()


def _outermost(name: str) -> str:
    """The LoRA layer that a weight is in. Those on a layer's stacked experts lie one inside the other."""
    return name.partition(".base_layer.")[0].partition(".lora_")[0].removesuffix(".weight")


def _structure(adapter: Adapter, source: ModelSource) -> lora.StoredLora:
    # Where the file has none, these are peft's defaults.
    others: dict[str, Any] = {"r": 8, "lora_alpha": 8} | adapter.settings
    others = {_OUR_NAMES.get(key, key): value for key, value in others.items() if key not in _ONLY_FOR_MERGING}
    if adapter.settings.get("ensure_weight_tying") and isinstance(targets := others.get("target_modules"), list):
        # peft then also adapts the head, and stores its factors without naming it.
        adapted = [key.removeprefix("base_model.model.").partition(".lora_A.") for key in adapter.tensors()]
        others["target_modules"] = [*targets, *(module for module, is_factor, _ in adapted if is_factor)]
    if source.has_scalar_head and isinstance(indices := others.get(token_rows.SETTING), dict):
        head = f".{_vocabulary_head(source)}"
        others[token_rows.SETTING] = {end: rows for end, rows in indices.items() if not head.endswith(f".{end}")}
    # What our keys cannot say stays among the others: no targets but parameters, and exclusion by a pattern.
    keys = ["dim", "alpha", "use_rslora", "use_dora", "modules_to_save"]
    keys += ["target_modules"] if others.setdefault("target_modules", None) else []
    keys += [] if isinstance(others.get("exclude_modules"), str) else ["exclude_modules"]
    ours = {key: others.pop(key) for key in keys if key in others}
    try:
        return lora.StoredLora(**ours, others=others)
    except ValidationError as error:
        (key, *_), problem = error.errors()[0]["loc"], error.errors()[0]["msg"]
        raise UserError(f"model: {adapter} has a bad {key}: {problem}. Correct its adapter_config.json.") from None


def _vocabulary_head(source: ModelSource) -> str:
    """Its name. A reward model leaves it out of an adapter, as it does out of a model's own files."""
    return head_name(build_empty(replace(source, has_scalar_head=False)))


def _adapted(source: ModelSource, structure: PeftConfig) -> PreTrainedModel:
    return build_empty(source.uncut(), structure)


def _trained(model: PreTrainedModel) -> dict[str, Size]:
    return {name: weight.shape for name, weight in model.named_parameters() if weight.requires_grad}


def _stored(model: PreTrainedModel, source: ModelSource, adapter: Adapter) -> dict[str, Tensor]:
    """The file's tensors under their names in `model`, which they have to fit."""
    stored, wanted = _as_peft_loads(model, adapter), model.state_dict()
    if source.has_scalar_head:
        head = _vocabulary_head(source)
        stored = {name: tensor for name, tensor in stored.items() if not name.startswith(f"{head}.")}
    ties = tied_names(model)
    stored = {ties.get(name, name) if token_rows.are_token_rows(name) else name: one for name, one in stored.items()}
    check = "Check that it is an adapter of this model"
    if unused := sorted(stored.keys() - wanted.keys()):
        raise UserError(
            f"model: {adapter} has {len(unused)} tensor(s) that '{source.name}' has no place for, such as "
            f"{unused[0]}. {check}, and for this method."
        )
    saved = {name for name in _trained(model) if not (source.has_scalar_head and name.startswith(f"{SCALAR_HEAD}."))}
    if missing := sorted(saved - stored.keys()):
        raise UserError(f"model: {adapter} lacks {len(missing)} of its weights, such as {missing[0]}. {check}.")
    for name, tensor in stored.items():
        if tensor.shape != wanted[name].shape:
            raise UserError(
                f"model: {name} has shape {list(tensor.shape)} in {adapter}, but '{source.name}' implies "
                f"{list(wanted[name].shape)}. {check}. If it added tokens: {MERGE_ELSEWHERE}"
            )
    return stored


def _as_peft_loads(model: PreTrainedModel, adapter: Adapter) -> dict[str, Tensor]:
    """peft knows how a file's keys map to a module's, also those from transformers 4. We take what it would load."""
    import peft

    found: dict[str, Tensor] = {}

    def take(_module: Any, tensors: dict[str, Tensor], *_: Any) -> None:
        found.update(tensors)
        tensors.clear()

    tensors = adapter.tensors()
    found |= token_rows.split_off(tensors)
    with model.register_load_state_dict_pre_hook(take), warnings.catch_warnings(action="ignore"):
        try:
            peft.set_peft_model_state_dict(model, tensors)
        except (ValueError, RuntimeError, KeyError) as error:
            raise UserError(f"model: peft cannot load {adapter}: {first_line(error)}") from None
    return found
