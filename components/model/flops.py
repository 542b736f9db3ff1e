"""How much arithmetic a micro-batch needs, from the tokens that are really computed."""

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedConfig

from meshtune.components.data.batching.micro_batch import MicroBatch
from meshtune.components.model.language_model import LanguageModel
from meshtune.components.model.patching.last_block import last_mlp
from meshtune.components.model.settings import setting
from meshtune.components.model.structure import blocks, output_head

# Dense bf16 TFLOP/s from the makers' data sheets. The first entry whose words are all in the card's name counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "GH200": 989, "B200": 2250}
_PEAKS |= {"A100": 312, "L40S": 362, "L4": 121, "A10": 125, "MI300X": 1307}


def peak_tflops(card: str) -> float | None:
    words = set(card.replace("-", " ").split())
    return next((peak for name, peak in _PEAKS.items() if words >= set(name.split())), None)


def throughput(flops_per_second: float, device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    """One rank's metrics. The share of the peak is among them only where the peak is known."""
    tflops = flops_per_second / 1e12
    peak = peak_tflops(torch.cuda.get_device_name(device)) if (device.type, dtype) == ("cuda", torch.bfloat16) else None
    return {"tflops": tflops} | ({"mfu": tflops / peak} if peak else {})


class FlopCounter:
    """Matmuls in the blocks and the head, forward and backward. What is recomputed to save memory does not count."""

    def __init__(self, model: LanguageModel) -> None:
        """Takes the model while it is still whole."""
        config, layers = model.model.config.get_text_config(), blocks(model.model).values()
        mlp = last_mlp(model.model) if model.path.shortcuts else None
        self._per_predicting_token = matmul_flops(mlp, config)
        self._per_token = sum(matmul_flops(layer, config) for layer in layers) - self._per_predicting_token
        self._per_label = matmul_flops(output_head(model.model), config)

        heads, window = setting(config, "num_attention_heads"), setting(config, "sliding_window")
        head_size = setting(config, "head_dim")
        width = heads * head_size if isinstance(heads, int) and head_size else setting(config, "hidden_size")
        self._per_pair = 12 * width if isinstance(heads, int) and isinstance(width, int) else 0
        kinds = setting(config, "layer_types") or ["sliding" if window else "full"] * len(layers)
        self._windows = [window if "sliding" in kind else None for kind in kinds if "sliding" in kind or "full" in kind]

    def __call__(self, batch: MicroBatch) -> float:
        pairs = {window: int(np.minimum(batch.positions + 1, window or np.inf).sum()) for window in set(self._windows)}
        return (
            self._per_token * len(batch)
            + self._per_predicting_token * len(np.unique(batch.labels[:, 0]))
            + self._per_label * len(batch.labels)
            + self._per_pair * sum(pairs[window] for window in self._windows)
        )


def matmul_flops(module: nn.Module | None, config: PreTrainedConfig) -> int:
    """For one token: two per weight forward, two for its input's gradient, and two for its own if it is trained."""
    active_experts = setting(config.get_text_config(), "num_experts_per_tok") or 1

    def used(name: str, weight: torch.Tensor) -> int:
        return weight[0].numel() * active_experts if weight.ndim == 3 and "expert" in name else weight.numel()

    weights = module.named_parameters() if module is not None else ()
    return sum((6 if weight.requires_grad else 4) * used(name, weight) for name, weight in weights if weight.ndim > 1)
