"""A model without weights, and later the memory for them."""

import copy
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from meshtune.components.config.schema import PeftConfig
from meshtune.components.errors import UserError, first_line
from meshtune.components.model.lora import add_adapters
from meshtune.components.model.source import ModelSource
from meshtune.components.model.structure import retie, scalar_head, set_tensor, tied_names

_HUGE = 2**28  # Elements. No buffer has that many.


def build_empty(source: ModelSource, peft: PeftConfig | None = None, attention: str = "eager") -> PreTrainedModel:
    """An fp32 model with its parameters on the meta device.

    Its buffers are real. Some, such as the rotary frequencies, are in no checkpoint and only the constructor
    knows them. Its `stock_ties` are those of the source, some of which adapters undo.
    """
    with register_module_parameter_registration_hook(_to_meta), _HugeOnMeta():  # type: ignore[arg-type]
        try:
            model = stock_model(source, attention)
        except Exception as error:  # A constructor fails in any way on a setting that it cannot use.
            raise UserError(
                f"model: transformers cannot build this model ({type(error).__name__}: {first_line(error)}). "
                "Check its config, and model.overrides."
            ) from None
    if source.has_scalar_head and type(scalar_head(model)) is not nn.Linear:
        raise UserError(
            f"method.name: reward needs a linear head at the last token, and {type(model).__name__} has another kind. "
            "Choose another model."
        )
    model.stock_ties = tied_names(model)
    add_adapters(model, peft)
    return model.train()


def stock_model(source: ModelSource, attention: str = "eager") -> PreTrainedModel:
    """In fp32, with random weights."""
    return source.auto_class.from_config(
        copy.deepcopy(source.config),
        dtype=torch.float32,
        attn_implementation=_attention_by_part(source, attention),
        trust_remote_code=source.trust_remote_code,
    )


def _attention_by_part(source: ModelSource, attention: str) -> dict[str, str | None] | str:
    """A vision tower keeps the attention that transformers chooses for it."""
    config, text = source.config, source.config.get_text_config()
    if text is config or not source.has_tower:
        return attention
    return {"": attention} | {name: attention if getattr(config, name) is text else None for name in config.sub_configs}


class _HugeOnMeta(TorchFunctionMode):
    """A weight exists for a moment before it is registered, and the system may refuse a stack of experts even that."""

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.empty, torch.zeros) and function(*args, **kwargs | {"device": "meta"}).numel() >= _HUGE:
            kwargs = kwargs | {"device": "meta"}
        return function(*args, **kwargs)


def _to_meta(_module: nn.Module, _name: str, parameter: Any) -> nn.Parameter | None:
    if parameter is None or parameter.is_meta:
        return None
    return nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def allocate(model: nn.Module, device: torch.device) -> None:
    """Give the parameters uninitialised memory. `to_empty` alone would also wipe the buffers and undo the ties."""
    ties, buffers = tied_names(model), dict(model.named_buffers(remove_duplicate=False))
    model.to_empty(device=device)
    retie(model, ties)
    for name, buffer in buffers.items():
        set_tensor(model, name, buffer.to(device))
