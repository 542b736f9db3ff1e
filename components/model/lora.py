"""LoRA through peft, on a model that has no weights yet."""

import copy
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from meshtune.components.config.schema import PeftConfig
from meshtune.components.device.backends import own_backends
from meshtune.components.errors import UserError, first_line, import_extra, suggest
from meshtune.components.model.patching.token_rows import TOKEN_ROWS
from meshtune.components.model.quantization.packing import Packing
from meshtune.components.model.seeding import seed_of
from meshtune.components.model.settings import setting
from meshtune.components.model.structure import (
    EXPERT_MATRICES,
    scalar_head,
    set_tensor,
    stored_tensors,
    tied_names,
    token_tables,
    unwrapped,
)
from meshtune.components.model.token_rows import SETTING, add_token_rows, are_token_rows, as_peft_stores

_NAME_THE_TARGETS = "Name the layers to adapt, as in peft.target_modules=[q_proj,v_proj]"
_WITHOUT_DORA = f" That is its adapter for fused experts and routers. {_NAME_THE_TARGETS}, or set peft.use_dora=false."


class Lora(PeftConfig):
    others: dict[str, Any]
    """peft's settings that the section has no key for, such as `rank_pattern`."""


class StoredLora(Lora):
    """The structure of an adapter that was read from a folder."""


def add_adapters(model: PreTrainedModel, config: PeftConfig | None) -> None:
    """In place, so that the model keeps its class and its modules their names."""
    if config is None:
        return
    peft = import_extra("peft", extra="lora", needed_for="peft")
    others = copy.deepcopy(config.others) if isinstance(config, Lora) else {}
    token_indices = others.pop(SETTING, None)
    if not isinstance(config, StoredLora):  # A stored one is checked against its tensors.
        for key in ("target_modules", "target_parameters", "exclude_modules", "modules_to_save"):
            _check_names(model, key, getattr(config, key) or ())
    saved = _trained_in_full(model, config)
    inside_saved = [name for parent in saved for name, _ in model.get_submodule(parent).named_modules(prefix=parent)]
    ties = tied_names(model)
    if pattern := others.get("exclude_modules"):
        others["exclude_modules"] = "|".join([pattern, *map(re.escape, inside_saved)])
    targets = config.target_modules
    settings = {
        "task_type": "SEQ_CLS" if scalar_head(model) else "CAUSAL_LM",
        "r": config.dim,
        "lora_alpha": config.alpha,
        "target_modules": list(targets) if isinstance(targets, tuple) else targets,
        "target_parameters": list(config.target_parameters) or None,
        "exclude_modules": [*config.exclude_modules, *inside_saved] or None,
        "use_rslora": config.use_rslora,
        "use_dora": config.use_dora,
        **(_scaled_for_experts(model, config) if config.moe_rank_scaling else {}),
    }
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about ties and Conv1D, both of which are taken care of.
            is_empty = next(model.parameters()).is_meta
            peft.inject_adapter_in_model(peft.LoraConfig(**settings | others), model, low_cpu_mem_usage=is_empty)
    except (ValueError, RuntimeError) as error:
        fix = _WITHOUT_DORA if config.use_dora and "ParamWrapper" in str(error) else ""
        raise UserError(f"peft: {first_line(error)}{fix}") from None
    _check_adapted(model, config, inside_saved)

    if config.dropout:
        _add_dropout(model, config.dropout)

    # As in peft, a tied weight that is trained or adapted becomes a weight of its own.
    for name, first_name in ties.items():
        owners = [path.rpartition(".")[0] for path in (name, first_name)]
        modules = [model.get_submodule(owner) for owner in owners]
        if any(owner in inside_saved for owner in owners) or any(unwrapped(module) is not module for module in modules):
            head = unwrapped(modules[0])
            head.weight = nn.Parameter(head.get_parameter("weight").detach().clone(), requires_grad=False)
            model.config.tie_word_embeddings = False
    # peft would train a copy of each of these beside the frozen original. Training the original is the same.
    for name in saved:
        model.get_submodule(name).requires_grad_(True)
    if token_indices:
        add_token_rows(model, token_indices, frozen_tables(model, config))


def _check_adapted(model: nn.Module, config: PeftConfig, inside_saved: list[str]) -> None:
    """peft takes some routers for plain linear layers, and heeds no exclusion where it adapts a weight."""
    for name, layer in model.named_modules():
        if hasattr(layer, "parameter_name"):
            is_excluded = _matches(name, config.exclude_modules) and not isinstance(config, StoredLora)
            if is_excluded or name in inside_saved:
                raise UserError(
                    f"peft.{'exclude_modules' if is_excluded else 'modules_to_save'}: peft adapts {name} all the same, "
                    f"as it does any router or fused experts that the targets reach. {_NAME_THE_TARGETS}, and leave "
                    "it out of peft.target_parameters."
                )
        elif "lora_A" in layer._modules and hasattr(unwrapped(layer), "top_k"):
            router = name.rpartition(".")[2]
            raise UserError(
                f"peft: the router {name} also returns its choices, so peft cannot adapt it as a layer. Set "
                f"peft.exclude_modules=[{router}]. To adapt it, name the other layers in peft.target_modules, and set "
                f"peft.target_parameters=[{router}.weight]."
            )


def _add_dropout(model: PreTrainedModel, rate: float) -> None:
    """Only now, because peft refuses it for the whole model if one adapter is on a weight and not on a layer."""
    layers: list[Any] = [layer for layer in model.modules() if "lora_dropout" in layer._modules]
    for layer in (layer for layer in layers if not hasattr(layer, "parameter_name")):
        layer.lora_dropout["default"] = nn.Dropout(rate)
    if not adapts_weights(model):
        model.peft_config["default"].lora_dropout = rate


def adapts_weights(model: nn.Module) -> bool:
    """Whether there are adapters of fused experts or of routers."""
    return any(hasattr(layer, "parameter_name") for layer in model.modules())


def _scaled_for_experts(model: PreTrainedModel, config: PeftConfig) -> dict[str, Any]:
    chosen = setting(model.config.get_text_config(), "num_experts_per_tok")
    if not chosen or config.dim < chosen:
        fix = f"Raise peft.dim to {chosen}" if chosen else "This model's config has none. Set it to false"
        raise UserError(f"peft.moe_rank_scaling divides peft.dim by num_experts_per_tok. {fix}.")
    # The first pattern that matches wins. The bracket keeps this one before peft's own when it sorts them to save.
    pattern = rf"(experts\.({'|'.join(EXPERT_MATRICES)}))"
    return {"rank_pattern": {pattern: config.dim // chosen}, "alpha_pattern": {pattern: config.alpha}}


def frozen_tables(model: nn.Module, config: PeftConfig) -> list[str]:
    """The embedding and the head, unless they are adapted or trained in full."""
    plain = (name for name, table in token_tables(model).items() if isinstance(table, nn.Embedding | nn.Linear))
    return [name for name in plain if not is_trained_in_full(model, config, f"{name}.weight")]


def _trained_in_full(model: nn.Module, config: PeftConfig) -> list[str]:
    head = scalar_head(model)
    return [name for name, module in model.named_modules() if module is head or _matches(name, config.modules_to_save)]


def is_trained_in_full(model: nn.Module, config: PeftConfig, name: str) -> bool:
    return name.startswith(tuple(f"{module}." for module in _trained_in_full(model, config)))


def _matches(name: str, endings: Iterable[str]) -> bool:
    return any(name == ending or name.endswith(f".{ending}") for ending in endings)


def _check_names(model: nn.Module, key: str, endings: str | tuple[str, ...]) -> None:
    """peft is content when any one name matches, so a misspelt one would silently train less."""
    names = [name for name, _ in (*model.named_modules(), *model.named_parameters())]
    for ending in () if isinstance(endings, str) else endings:
        if not any(_matches(name, [ending]) for name in names):
            known = {name.rpartition(".")[2] for name, module in model.named_modules() if module._parameters}
            raise UserError(f"peft.{key}: the model has no module '{ending}'. {suggest(ending, known)}")


def is_adapter_weight(name: str) -> bool:
    return ".lora_" in name


def stock_name(name: str) -> str:
    """A base weight's name in the model without adapters."""
    return name.replace(".base_layer", "")


def names_by_stock_name(model: nn.Module, ties: Mapping[str, str]) -> dict[str, list[str]]:
    """The base weights that start from each of the stock model's. Adapters may have undone some of its `ties`."""
    names = defaultdict(list)
    for name, _ in stored_tensors(model):
        if not is_adapter_weight(name):
            names[ties.get(stock_name(name), stock_name(name))].append(name)
    return names


def with_adapter_weights(
    model: PreTrainedModel,
    stock_weights: Iterable[tuple[str, Tensor]],
    shapes: dict[str, torch.Size],
    seed: int,
    held: Mapping[str, Packing] | None = None,
) -> Iterator[tuple[str, Tensor]]:
    """The stock model's weights under the adapted model's names, and adapters that depend on the seed alone.

    A stored adapter's weights end `stock_weights`, and so replace the drawn ones. `held` are those in NF4.
    """
    own_names = names_by_stock_name(model, model.stock_ties)
    for name, _ in stored_tensors(model):
        if is_adapter_weight(name) and "lora_magnitude_vector" not in name and not are_token_rows(name):
            yield name, _initial_adapter(name, shapes[name], seed)
    for stock, tensor in stock_weights:
        if is_adapter_weight(stock) and stock in shapes:
            yield stock, tensor
        for name in own_names[stock]:
            yield name, tensor
            if (rows := f"{name.removesuffix('.weight')}.{TOKEN_ROWS}") in shapes:
                yield rows, tensor[model.get_submodule(name.removesuffix(".weight")).row_tokens]
            layer = name.removesuffix(".base_layer.weight")
            if (magnitude := f"{layer}.lora_magnitude_vector.default.weight") in shapes:
                # DoRA starts from the length of each output's weights, as the forward pass sees them.
                seen = held[name].rounded(tensor) if held and name in held else tensor.float()
                is_transposed = not isinstance(unwrapped(model.get_submodule(layer)), nn.Linear)
                yield magnitude, torch.linalg.vector_norm(seen, dim=0 if is_transposed else 1)


def _initial_adapter(name: str, shape: torch.Size, seed: int) -> Tensor:
    """peft's distributions, with each factor seeded by its name."""
    generator = torch.Generator().manual_seed(seed_of(name, seed))
    if ".lora_A." in name:
        return nn.init.kaiming_uniform_(torch.empty(shape), a=5**0.5, generator=generator)
    return torch.randn(shape, generator=generator) if ".lora_embedding_B." in name else torch.zeros(shape)


def adapter_file_contents(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Adapters and fully trained modules under the keys that stock peft loads."""
    import peft

    factors = {name: tensor for name, tensor in tensors.items() if is_adapter_weight(name) and not are_token_rows(name)}
    adapters = peft.get_peft_model_state_dict(model, factors, save_embedding_layers=False)
    others = {as_peft_stores(name): tensor for name, tensor in tensors.items() if name not in factors}
    return {f"base_model.model.{name}": tensor for name, tensor in (adapters | others).items()}


def save_adapter_config(
    model: PreTrainedModel, config: PeftConfig, base_model: str | None, commit: str | None, folder: Path
) -> None:
    settings = copy.deepcopy(model.peft_config["default"])
    settings.base_model_name_or_path, settings.revision, settings.inference_mode = base_model, commit, True
    # In full, because peft would take `norm` to mean every module whose name ends in those letters.
    settings.modules_to_save = _trained_in_full(model, config) or None
    settings.trainable_token_indices = config.others.get(SETTING) if isinstance(config, Lora) else None
    settings.save_pretrained(str(folder))


@own_backends()
def merged(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some whole layers' tensors, with their adapters folded in. `model` is on the meta device, and stays there."""
    empty = {name: model.get_parameter_or_buffer(name) for name in tensors}
    for name, tensor in tensors.items():
        set_tensor(
            model, name, nn.Parameter(tensor.float().clone()) if isinstance(empty[name], nn.Parameter) else tensor
        )
    for path in dict.fromkeys(name.partition(".lora_")[0] for name in tensors if is_adapter_weight(name)):
        layer: Any = model.get_submodule(path)
        if f"{path}.{TOKEN_ROWS}" in tensors:
            layer.weight.data[layer.row_tokens] = getattr(layer, TOKEN_ROWS).data
        else:
            layer.merge()
    found = {
        stock_name(name): model.get_parameter_or_buffer(name).detach()
        for name in tensors
        if not is_adapter_weight(name)
    }
    for name, tensor in empty.items():
        set_tensor(model, name, tensor)
    return found
