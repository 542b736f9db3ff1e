"""A LoRA adapter's folder, as meshtune or stock peft wrote it: its settings and its tensors."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from meshtune.components.checksums import file_digest
from meshtune.components.config.quantization import QuantizationConfig
from meshtune.components.errors import UserError
from meshtune.components.model.hub import ADAPTER_CONFIG, Home
from meshtune.components.model.tensor_files import read_tensors
from meshtune.components.model.token_rows import MERGE_ELSEWHERE, SETTING, is_well_formed, tokens_in
from meshtune.components.run.folder import TRAINING_FACTS

# The settings that we follow, and those that do not change what a trained adapter computes. Any other that is on is
# refused, so that a variant which peft adds later is never taken for plain LoRA.
_FOLLOWED = (
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "bias", "ensure_weight_tying"),
    *("target_modules", "target_parameters", "exclude_modules", "modules_to_save"),
    *("layers_to_transform", "layers_pattern", SETTING),
)
_WITHOUT_EFFECT = (
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "init_lora_weights", "runtime_config", "megatron_core"),
    *("qalora_group_size", "eva_config", "loftq_config", "corda_config"),
)
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class Adapter:
    home: Home
    file: Path
    settings: dict[str, Any]
    """Those that decide what it computes, under peft's names."""
    base_model: str | None
    revision: str | None
    """The base model's."""
    nf4: QuantizationConfig | None
    """How the base model was held while meshtune trained this adapter. It is an adapter of those rounded weights."""

    @classmethod
    def open(cls, home: Home, key: str) -> Self:
        path = home.folder / ADAPTER_CONFIG
        try:
            written = json.loads(path.read_bytes())
            kind = written["peft_type"]
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{key}: {path} is not an adapter's config. Download or copy it again.") from None
        if reason := _why_not_plain(kind, written):
            raise UserError(f"{key}: '{home.name}' {reason}. {MERGE_ELSEWHERE}")
        if (file := home.adapter_file()) is None:
            raise UserError(f"{key}: '{home.name}' has no adapter_model.safetensors. Download or copy it again.")
        settings = {name: written[name] for name in _FOLLOWED if written.get(name) is not None}
        base = written.get("base_model_name_or_path") or None, written.get("revision")
        return cls(home, file, settings, *base, _trained_on(home.folder / TRAINING_FACTS, key))

    def __str__(self) -> str:
        return f"the adapter '{self.home.name}'"

    def tensors(self) -> dict[str, Tensor]:
        return read_tensors(self.file)

    def digest(self) -> bytes:
        return json.dumps(self.settings, sort_keys=True).encode() + bytes.fromhex(file_digest(self.file))

    def rows(self, stored: int, tokens: int) -> int:
        """Of the embedding that it was trained with, given those of its base model and its tokenizer's tokens."""
        needed = max(stored, 1 + max(tokens_in(self.settings.get(SETTING)), default=0))
        if max(needed, tokens) == stored:
            return stored
        # After a resize, it may hold whole tables, which may be padded beyond the tokenizer.
        outside = [tensor for key, tensor in self.tensors().items() if not any(map(str.isdigit, key.split(".")))]
        return max([needed, *(len(tensor) for tensor in outside if tensor.ndim == 2 and len(tensor) >= tokens)])

    def changes_vocabulary_weights(self, vocab_size: int) -> bool:
        """Whether it adapts or replaces the embedding or the head, which are then no longer one weight."""
        saved = tuple(self.settings.get("modules_to_save", ()))
        return any(
            ".lora_" in key or key.rpartition(".")[0].endswith(saved)
            for key, tensor in self.tensors().items()
            if vocab_size in tensor.shape and not any(part.isdigit() for part in key.split("."))
        )


def _trained_on(facts: Path, key: str) -> QuantizationConfig | None:
    try:
        section = json.loads(facts.read_bytes()).get("quantization") if facts.is_file() else None
        return section and QuantizationConfig.model_validate(section)
    except (ValueError, AttributeError):
        raise UserError(f"{key}: {facts} is damaged. Download or copy it again.") from None


def _why_not_plain(kind: str, written: dict[str, Any]) -> str | None:
    if kind != "LORA":
        return f"is an adapter of the type {kind}, and meshtune reads only LORA"
    if (init := written.get("init_lora_weights", True)) not in _INITS_THAT_KEEP_THE_BASE:
        return f"has init_lora_weights={init}, so it may have been trained on other weights than its base model's"
    if not is_well_formed(written.get(SETTING) or []):
        return f"has {SETTING} that are no lists of different token ids"
    others = [name for name, value in written.items() if value and name not in (*_FOLLOWED, *_WITHOUT_EFFECT)]
    return f"sets {others[0]}, which meshtune does not support" if others else None
