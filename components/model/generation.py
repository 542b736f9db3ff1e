"""Generating with stock transformers and peft, as whoever gets the model will."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from meshtune.components.device.backends import has_bf16, own_backends
from meshtune.components.errors import UserError, first_line, import_extra
from meshtune.components.model.balance import for_inference
from meshtune.components.model.settings import position_table_size
from meshtune.components.model.source import ModelSource

_TOKENS_PER_BATCH = 4096


class Generator:
    def __init__(self, source: ModelSource, adapter: Path | None, stop_ids: Sequence[int], temperature: float) -> None:
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        source.weight_files()
        try:
            model = AutoModelForCausalLM.from_pretrained(
                source.weights,
                config=for_inference(source.config),
                dtype="auto" if self._device == "cuda" and has_bf16() else torch.float32,
                trust_remote_code=source.trust_remote_code,
            )
        except OSError as error:
            raise UserError(f"Cannot load the weights of {source.name}: {first_line(error)}") from None
        # From scratch, so that a repetition penalty or the like in the model's folder does not bend the answers.
        sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
        self._stop_ids, self._pad_id = list(stop_ids), next(iter(stop_ids), 0)
        model.generation_config = GenerationConfig(
            eos_token_id=self._stop_ids or None, pad_token_id=self._pad_id, **sampling
        )
        if adapter is not None:
            peft = import_extra("peft", extra="lora", needed_for="A LoRA run")
            model = peft.PeftModel.from_pretrained(model, str(adapter))
        self._model = model.to(self._device).eval()
        self._most_positions = position_table_size(source.config)

    def answers(self, prompts: Sequence[list[int]], limits: Sequence[int]) -> Iterator[tuple[int, list[int]]]:
        """Each prompt's index, and at most its limit of new tokens, without the one that stopped it. Shortest first."""
        if self._most_positions:
            if (longest := max(map(len, prompts))) >= self._most_positions:
                raise UserError(f"A prompt has {longest} tokens, but the model has {self._most_positions} positions.")
            limits = [min(limit, self._most_positions - len(ids)) for ids, limit in zip(prompts, limits, strict=True)]
        batch: list[int] = []
        for index in sorted(range(len(prompts)), key=lambda index: len(prompts[index])):
            length = len(prompts[index]) + max(limits[member] for member in (*batch, index))
            if batch and (length * (len(batch) + 1) > _TOKENS_PER_BATCH or length > (self._most_positions or length)):
                yield from self._generate(batch, prompts, limits)
                batch = []
            batch.append(index)
        yield from self._generate(batch, prompts, limits)

    def _generate(
        self, batch: list[int], prompts: Sequence[list[int]], limits: Sequence[int]
    ) -> Iterator[tuple[int, list[int]]]:
        width = len(prompts[batch[-1]])
        padded = [[-1] * (width - len(prompts[index])) + prompts[index] for index in batch]
        ids = torch.tensor(padded, device=self._device)
        with own_backends():
            output = self._model.generate(
                input_ids=ids.where(ids >= 0, self._pad_id),
                attention_mask=(ids >= 0).long(),
                max_new_tokens=max(limits[index] for index in batch),
                use_cache=True,
            )
        for index, new in zip(batch, output[:, width:].tolist(), strict=True):
            yield index, until_stop(new[: limits[index]], self._stop_ids)


def until_stop(ids: list[int], stop_ids: Sequence[int]) -> list[int]:
    return ids[: next((place for place, token in enumerate(ids) if token in stop_ids), len(ids))]
