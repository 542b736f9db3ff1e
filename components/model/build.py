"""A model without weights, and later the memory for them."""

import copy
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from meshtune.components.errors import UserError, first_line
from meshtune.components.model.source import ModelSource
from meshtune.components.model.structure import retie, scalar_head, set_tensor, tied_names

_HUGE = 2**28  # Elements. No buffer has that many.


def build_empty(source: ModelSource, attention: str = "eager") -> PreTrainedModel:
    """An fp32 model with its parameters on the meta device.

    Its buffers are real. Some, such as the rotary frequencies, are in no checkpoint and only the constructor
    knows them.
    """
    config = copy.deepcopy(source.config)
    kinds = attention_by_part(source, attention)
    with register_module_parameter_registration_hook(_to_meta), _HugeOnMeta():  # type: ignore[arg-type]
        try:
            model = source.auto_class.from_config(
                config, dtype=torch.float32, attn_implementation=kinds, trust_remote_code=source.trust_remote_code
            )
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
    return model.train()


def attention_by_part(source: ModelSource, attention: str) -> dict[str, str | None] | str:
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
