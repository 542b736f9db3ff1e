"""Which layers tensor parallelism cuts, and how: by the user's plan, the model's own, or ours."""

import logging
import math
import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from torch import nn
from transformers import PreTrainedModel

from meshtune.components.config.distributed import DistributedConfig
from meshtune.components.errors import UserError, suggest
from meshtune.components.model.settings import setting
from meshtune.components.model.structure import blocks, fused_experts, is_attention, kind_of, output_head, scalar_head
from meshtune.components.parallel.tensor_styles import (
    CUTS_INPUT,
    CUTS_OUTPUT,
    HEAD_COUNTS,
    NEEDS_PARTNER,
    STYLE_NAMES,
    Style,
    TpPlan,
    all_cuts,
    cuts,
    features,
    has_stacked_weights,
    is_delta_net,
    is_linear,
    parent_of,
)

logger = logging.getLogger(__name__)

_WRITER = re.compile(r"\.(o|out|down)_proj$")
_STANDING_ALONE = {
    Style.COLWISE: Style.COLWISE_GATHER_OUTPUT,
    Style.PACKED_COLWISE: Style.COLWISE_GATHER_OUTPUT,
    Style.ROWWISE: Style.ROWWISE_SPLIT_INPUT,
}


def choose_plan(model: PreTrainedModel, config: DistributedConfig, mismatch: Callable[[TpPlan], str | None]) -> TpPlan:
    """`mismatch` tries a plan on a small copy of the model, and says why it is not exact."""
    size, vocabulary = config.tp_size, _vocabulary_plan(model)
    taken = fused_experts(model).keys() if config.ep_size > 1 else set()  # Expert parallelism cuts them.

    def without_those(plan: TpPlan) -> TpPlan:
        return {name: style for name, style in plan.items() if name not in taken}

    if reason := mismatch({}):
        raise UserError(f"No tensor-parallel plan can be checked, because {reason}. Use distributed.tp_size=1.")
    if config.tp_plan is not None:
        origin, wanted = "distributed.tp_plan", _users_plan(model, config.tp_plan)
    elif config.use_hf_tp_plan:
        origin, wanted = "the model's own plan", _models_plan(model)
        if not wanted.keys() - vocabulary.keys():
            raise UserError(
                "distributed.use_hf_tp_plan: this model has no plan of its own. Remove the key to use ours."
            )
    else:
        origin = "meshtune's plan"
        wanted = _derived_plan(model, lambda plan: mismatch(_fitted(model, without_those(plan), size)))

    wanted = without_those(wanted)
    plan = _fitted(model, wanted, size)
    inner = {name: style for name, style in wanted.items() if name not in vocabulary}
    if not plan or (inner and not inner.keys() & plan.keys()):
        sizes = [str(other) for other in range(1, 17) if _fitted(model, inner, other)]
        raise UserError(
            f"distributed.tp_size={size} divides none of the layers in {origin}. Use one of: {', '.join(sizes)}."
        )
    if reason := mismatch(plan):
        ours = "" if origin == "meshtune's plan" else " meshtune's own plan, or"
        raise UserError(
            f"Tensor parallelism with {origin} would not be exact: {reason}. Use{ours} distributed.tp_size=1."
        )
    _report(model, origin, wanted, plan, size, tuple(f"{name}." for name in taken))
    return plan


def _users_plan(model: nn.Module, patterns: dict[str, str]) -> TpPlan:
    plan = {}
    for pattern, style_name in patterns.items():
        where = f"distributed.tp_plan: '{pattern}'"
        if style_name not in STYLE_NAMES:
            raise UserError(f"{where} has the unknown style '{style_name}'. {suggest(style_name, STYLE_NAMES)}")
        if not (names := _matching(model, pattern)):
            known = _kinds(name for name, module in model.named_modules() if list(module.parameters(recurse=False)))
            raise UserError(f"{where} matches no module. {suggest(pattern, known)}")
        for name in names:
            if (style := _suited(model, name, STYLE_NAMES[style_name])) is None:
                kind = type(model.get_submodule(name)).__name__
                raise UserError(f"{where} matches {name}, a {kind}, which cannot be cut as {style_name}.")
            plan[name] = style
    return _with_ties(model, plan)


def _models_plan(model: PreTrainedModel) -> TpPlan:
    """A layer whose style we do not have stays replicated, which the report shows."""
    plan = {}
    for pattern, style_name in (model.tp_plan or {}).items():
        for name in _matching(model, pattern):
            plan[name] = _suited(model, name, STYLE_NAMES.get(style_name, Style.REPLICATE)) or Style.REPLICATE
    return _with_ties(model, plan)


def _matching(model: nn.Module, pattern: str) -> list[str]:
    """A pattern may leave out the start of a name, as the plans in model configs do."""
    return [
        name for name, _ in model.named_modules() if fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")
    ]


def _suited(model: nn.Module, name: str, style: Style) -> Style | None:
    """What `style` means for this module, or None if it means nothing."""
    module = model.get_submodule(name)
    if style is Style.REPLICATE:
        return style
    if isinstance(module, nn.Embedding):
        return Style.EMBEDDING_ROWWISE if style in (*CUTS_INPUT, Style.EMBEDDING_ROWWISE) else None
    if module is scalar_head(model):
        return None
    if module is output_head(model):
        return Style.COLWISE_GATHER_OUTPUT if style in CUTS_OUTPUT and is_linear(module) else None
    if has_stacked_weights(module):
        return style if style is Style.EXPERTS else None
    return style if is_linear(module) and style in (*CUTS_INPUT, *CUTS_OUTPUT) else None


def _vocabulary_plan(model: PreTrainedModel) -> TpPlan:
    embedding, head = model.get_input_embeddings(), output_head(model)
    if not (isinstance(embedding, nn.Embedding) and isinstance(head, nn.Linear)):
        return {}
    styles = {id(embedding): Style.EMBEDDING_ROWWISE}
    if head is not scalar_head(model):
        styles[id(head)] = Style.COLWISE_GATHER_OUTPUT
    return {name: styles[id(module)] for name, module in model.named_modules() if id(module) in styles}


def _with_ties(model: PreTrainedModel, plan: TpPlan) -> TpPlan:
    """A tied embedding and head are one weight, so a plan that cuts either cuts both."""
    plan = {name: style for name, style in plan.items() if style is not Style.REPLICATE}
    vocabulary = _vocabulary_plan(model)
    is_tied = len({id(model.get_submodule(name).weight) for name in vocabulary}) == 1
    return plan | vocabulary if is_tied and plan.keys() & vocabulary.keys() else plan


def _derived_plan(model: PreTrainedModel, mismatch: Callable[[TpPlan], str | None]) -> TpPlan:
    """For each kind of module in a block, the cheapest way to cut it that proves exact."""
    own, width = _models_plan(model), setting(model.config.get_text_config(), "hidden_size") or math.inf
    options: dict[tuple[str, ...], list[TpPlan]] = {("vocabulary",): [_vocabulary_plan(model)]}
    for block_name, block in blocks(model).items():
        for name, module in block.named_modules(prefix=block_name):
            kind = kind_of(name), type(module).__name__
            for rank, option in enumerate(_ways_to_cut(name, module, own, width)):
                ranked = options.setdefault(kind, [])
                ranked += [{}] * (rank == len(ranked))
                ranked[rank] = ranked[rank] | option

    plan = {name: style for ranked in options.values() for name, style in ranked[0].items()}
    if mismatch(plan):
        plan = {}
        for ranked in options.values():
            plan |= next((option for option in ranked if not mismatch(plan | option)), {})
    return plan


def _ways_to_cut(name: str, module: nn.Module, own: TpPlan, model_width: float) -> list[TpPlan]:
    """Guesses for one module's own layers, best first. One of them is taken to read what the others produce."""
    if has_stacked_weights(module):
        # peft adds an adapter's product to the whole stack of experts, so adapted ones cannot be cut.
        return [] if name.endswith(".base_layer") else [{name: Style.EXPERTS}]
    sizes = {f"{name}.{key}": features(child) for key, child in module.named_children() if is_linear(child)}
    if len(sizes) < 2:
        # A layer without a partner is worth a collective of its own only if it is large, which a router is not.
        return [{layer: Style.COLWISE_GATHER_OUTPUT} for layer in sizes if min(sizes[layer]) >= model_width]
    ways = []
    planned = {layer: own[layer] for layer in sizes if layer in own}
    if Style.ROWWISE in planned.values():
        ways.append(planned)
    widths = [inputs for inputs, _ in sizes.values()]
    hidden_size = max(widths, key=widths.count)
    writers = [layer for layer, (_, outputs) in sizes.items() if outputs == hidden_size]
    # Square layers all look alike. Unless its name says so, the writer is the last.
    writers.sort(key=lambda layer: bool(_WRITER.search(layer)))
    if writers:
        readers = [layer for layer in sizes if layer != writers[-1]]
        if len(readers) == 1 and sizes[readers[0]][1] > sizes[writers[-1]][0]:
            ways.append({readers[0]: Style.PACKED_COLWISE, writers[-1]: Style.ROWWISE})
        ways.append(dict.fromkeys(readers, Style.COLWISE) | {writers[-1]: Style.ROWWISE})
    alone = {
        layer: Style.ROWWISE_SPLIT_INPUT if layer in writers[-1:] else Style.COLWISE_GATHER_OUTPUT for layer in sizes
    }
    # A state-space layer reads the weights of its inner projections without calling them.
    return [*ways, alone, {layer: style for layer, style in alone.items() if model_width in sizes[layer]}]


def _fitted(model: PreTrainedModel, plan: TpPlan, size: int) -> TpPlan:
    """The plan as far as `size` divides it. Partners that it does not divide stand alone, or else stay whole."""
    indivisible = {
        parent_of(name)
        for name, style in plan.items()
        if style in NEEDS_PARTNER and not (_divides(model, name, plan, size) and _heads_divide(model, name, plan, size))
    }
    plan = {
        name: _STANDING_ALONE.get(style, style) if parent_of(name) in indivisible else style
        for name, style in plan.items()
    }
    vocabulary = _vocabulary_plan(model)
    return {name: style for name, style in plan.items() if name in vocabulary or _divides(model, name, plan, size)}


def _divides(model: nn.Module, name: str, plan: TpPlan, size: int) -> bool:
    return all(
        model.get_parameter(f"{name}.{key}").shape[cut.dim] % (cut.parts * size) == 0
        for key, cut in cuts(model, name, plan).items()
    )


def _heads_divide(model: PreTrainedModel, name: str, plan: TpPlan, size: int) -> bool:
    module = model.get_submodule(parent_of(name))
    if is_delta_net(module):
        return vars(module)["num_k_heads"] % size == 0
    if not is_attention(module):
        return True
    config = model.config.get_text_config()
    counts = [count for key in HEAD_COUNTS for count in (getattr(module, key, None), setting(config, key))]
    # Where layers differ, only the layer itself knows.
    head_size, outputs = getattr(module, "head_dim", None), features(model.get_submodule(name))[1]
    if plan[name] is Style.COLWISE and head_size and outputs % head_size == 0:
        counts.append(outputs // head_size)
    return all(count % size == 0 for count in counts if isinstance(count, int))


def _kinds(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(map(kind_of, names)))


def _report(
    model: PreTrainedModel, origin: str, wanted: TpPlan, plan: TpPlan, size: int, experts: tuple[str, ...]
) -> None:
    cut = all_cuts(model, plan)
    whole = {
        name: parameter.numel()
        for name, parameter in model.named_parameters()
        if name not in cut and not name.startswith(experts)
    }
    logger.info(
        "Tensor parallel over %d ranks with %s: %.1f%% of the weights are sharded. Replicated: %s.",
        size,
        origin,
        100 - 100 * sum(whole.values()) / model.num_parameters(),
        ", ".join(_kinds(name.removesuffix(".weight") for name in whole)) or "nothing",
    )
    gathering = (name for name in plan if wanted[name] is Style.ROWWISE_SPLIT_INPUT)
    if gathered := _kinds(map(parent_of, gathering)):
        logger.info(
            "The plan gathers the projections of %s, so every rank repeats the work between them.", ", ".join(gathered)
        )
    if demoted := _kinds(parent_of(name) for name in plan if plan[name] is not wanted[name]):
        sizes = [str(other) for other in range(2, 17) if _fitted(model, wanted, other) == wanted]
        logger.info(
            "%d does not divide the heads or features of %s. Their weights are sharded, but each projection takes a "
            "collective and every rank repeats the attention. Sizes without that cost: %s.",
            size,
            ", ".join(demoted),
            ", ".join(["1", *sizes]),
        )
