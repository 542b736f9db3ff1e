"""What the benchmark and the roofline estimate train: full-length samples of random tokens, on random weights."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from benchmarks.gpu.models import MODELS, TOY
from meshtune.components.data.sample import IGNORE_INDEX, Sample

BATCH_SIZE = 8
LORA_RANK = 16


@dataclass(frozen=True)
class Workload:
    name: str
    model: dict[str, Any]
    lora: bool
    least_gib: float
    """Of device memory, for the trainer that needs more."""
    length: int = 4096

    @property
    def token_budget(self) -> int:
        """Two samples, as in Automodel's benchmark. With room for only one, nothing could be shared."""
        return 2 * self.length

    def toy(self) -> "Workload":
        return replace(self, name=f"A toy in place of {self.name}", model=TOY, length=64)

    def samples(self, shared: bool) -> list[Sample]:
        """Either every token is a label, or the first three quarters are a prompt that all the samples share."""
        ids = np.random.default_rng(0).integers(0, self.model["vocab_size"], (BATCH_SIZE, self.length))
        prompt = self.length * 3 // 4 * shared
        ids[:, :prompt] = ids[0, :prompt]
        return [Sample(row, np.where(np.arange(self.length) < prompt, IGNORE_INDEX, row)) for row in ids]


WORKLOADS = {
    "1b-full": Workload("Llama-3.2-1B, full", MODELS["llama3_2_1b"], lora=False, least_gib=44),
    "8b-lora": Workload("Llama-3.1-8B, LoRA", MODELS["llama3_1_8b"], lora=True, least_gib=70),
}
