"""Checkpoints that come quantized: bitsandbytes' 4 bits, FP8 in blocks, and MXFP4. They are read as plain floats."""

import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from meshtune.components.config.quantization import QuantizationConfig
from meshtune.components.errors import UserError

KEY = "quantization_config"
# For each method: what a weight's key gains to name its first companion, and all of its stored parts.
_PARTS = {
    "bitsandbytes": (
        r"\.quant_state\.bitsandbytes__(nf4|fp4)",
        ("", ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map"),
    ),
    "fp8": (r"_scale_inv", ("",)),
    "mxfp4": (r"_scales", ("_blocks",)),
}
_FP4_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class StoredQuantization:
    settings: dict[str, Any]
    method: str

    @classmethod
    def take_from(cls, config: Any, where: str, has_weights: bool) -> Self | None:
        """Leaves the config of the model as it is trained and exported."""
        found = [vars(part).pop(KEY, None) for part in (config, config.get_text_config())]
        if not (has_weights and (settings := next(filter(None, found), None))):
            return None
        method = settings.get("quant_method") or "bitsandbytes"
        kind = "bitsandbytes' 8 bits" if method == "bitsandbytes" and not settings.get("load_in_4bit") else method
        if kind not in _PARTS:
            raise UserError(
                f"{where} is quantized with {kind}, and meshtune reads only bitsandbytes' 4 bits, block FP8 and MXFP4. "
                "Use the unquantized model. For an adapter, name that in model.base_model."
            )
        return cls(settings, method)

    @property
    def nf4(self) -> QuantizationConfig | None:
        """What holds the weights as the files do."""
        if self.method != "bitsandbytes" or self.settings.get("bnb_4bit_quant_type") != "nf4":
            return None
        return QuantizationConfig(
            bnb_4bit_use_double_quant=bool(self.settings.get("bnb_4bit_use_double_quant")),
            llm_int8_skip_modules=self.settings.get("llm_int8_skip_modules") or (),
            experts=False,
        )

    def parts(self, dtypes: Mapping[str, str | None]) -> dict[str, list[str]]:
        """The stored keys that each quantized weight is made of. `dtypes` is None for a plain float."""
        marker, endings = _PARTS[self.method]
        found = {}
        for key in dtypes:
            # A scale beside a weight that needs none stays where it is, and is then refused as unused.
            if (match := re.fullmatch(f"(.+){marker}", key)) and self._holds_codes(match[1] + endings[0], dtypes):
                found[match[1]] = [key, *(match[1] + ending for ending in endings if match[1] + ending in dtypes)]
        return found

    def _holds_codes(self, key: str, dtypes: Mapping[str, str | None]) -> bool:
        if self.method == "fp8":
            return bool(re.search("F8_E|float8", dtypes.get(key) or ""))
        return key in dtypes  # bitsandbytes may store its bytes as any dtype.

    def dequantize(
        self, stored: dict[str, Tensor], parts: Mapping[str, Collection[str]], home: str, transposed: tuple[str, ...]
    ) -> None:
        """In place. bitsandbytes has turned the `transposed` weights of GPT-2's layers around."""
        for name, keys in parts.items():
            if not stored.keys().isdisjoint(keys):
                try:
                    own = {key.removeprefix(name): stored.pop(key) for key in keys}
                    stored[name] = self._weight(own)
                    if self.method == "bitsandbytes" and name.endswith(transposed):
                        stored[name] = stored[name].T.contiguous()
                except (KeyError, ValueError, RuntimeError):
                    raise UserError(
                        f"model: in '{home}', the scales of {name} are incomplete, or do not fit it and the config's "
                        f"{KEY}. Download or copy the model again."
                    ) from None

    def _weight(self, parts: dict[str, Tensor]) -> Tensor:
        if self.method == "fp8":
            return _of_fp8(parts[""], parts["_scale_inv"], self.settings.get("weight_block_size") or (128, 128))
        return _of_mxfp4(parts["_blocks"], parts["_scales"]) if self.method == "mxfp4" else _of_bitsandbytes(parts)


def without_quantization(written: dict[str, Any]) -> dict[str, Any]:
    """A config.json, for weights that are plain floats again."""
    return {
        key: without_quantization(value) if isinstance(value, dict) else value
        for key, value in written.items()
        if key != KEY
    }


def _of_fp8(codes: Tensor, scales: Tensor, block: Collection[int]) -> Tensor:
    """A block at the edge may be partial. A matrix may also have one scale for all of it."""
    scales = torch.exp2(scales - 127.0) if scales.dtype == torch.uint8 else scales.float()
    if scales.numel() == math.prod(codes.shape[:-2]):
        return codes.float().mul_(scales.view(*codes.shape[:-2], 1, 1))
    for dim, size in zip((-2, -1), block, strict=True):
        if scales.shape[dim] != math.ceil(codes.shape[dim] / size):
            raise ValueError
        scales = scales.repeat_interleave(size, dim).narrow(dim, 0, codes.shape[dim])
    return codes.float().mul_(scales)


def _of_mxfp4(blocks: Tensor, exponents: Tensor) -> Tensor:
    """From [expert, output, block, 16] to [expert, input, output]. bf16 holds every value exactly."""
    values = torch.tensor([*_FP4_SIZES, *(-size for size in _FP4_SIZES)], dtype=torch.bfloat16)
    if blocks.shape[:-1] != exponents.shape:
        raise ValueError

    def experts() -> Iterator[Tensor]:
        for codes, exponent in zip(blocks, exponents, strict=True):
            pairs = values[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()]
            yield pairs.mul_(torch.exp2(exponent - 127.0)[..., None]).flatten(1).T

    return torch.stack(list(experts()))


def _of_bitsandbytes(parts: dict[str, Tensor]) -> Tensor:
    (state,) = (json.loads(bytes(tensor.tolist())) for key, tensor in parts.items() if "quant_state" in key)
    scales = parts[".absmax"]
    if "nested_offset" in state:
        largest = parts[".nested_absmax"].repeat_interleave(state["nested_blocksize"])[: len(scales)]
        scales = parts[".nested_quant_map"][scales.int()] * largest + state["nested_offset"]
    codes, count = parts[""].flatten().view(torch.uint8), math.prod(state["shape"])
    values = parts[".quant_map"][torch.stack([codes >> 4, codes & 15], 1).flatten()[:count].int()]
    return values.mul_(scales.repeat_interleave(state["blocksize"])[:count]).view(state["shape"])
