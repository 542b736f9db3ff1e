"""One trainer's speed on one workload, with and without shared prefixes. It writes a list of results as JSON."""

import argparse
import json
import logging.handlers
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu.workloads import BATCH_SIZE, LORA_RANK, WORKLOADS, Workload
from meshtune.components.config.validation import validate
from meshtune.components.data.sample import Sample
from meshtune.components.launch.allocator import peak_memory_gib
from meshtune.components.model.flops import matmul_flops
from meshtune.components.model.source import ModelSource
from meshtune.components.parallel.mesh import local_device
from meshtune.recipes.trainer import Trainer

WARM_UP_STEPS, TIMED_STEPS = 1, 3
LEARNING_RATE = 1e-5
Step = Callable[[list[Sample]], tuple[float, float]]
"""Trains on a global batch, and returns its loss and the FLOPs of the tokens that were computed."""


class SameBatch:
    def __init__(self, samples: list[Sample]) -> None:
        self._samples = samples

    def __getitem__(self, _step: int) -> list[Sample]:
        return self._samples


def meshtune_step(workload: Workload, device: torch.device) -> Step:
    rows = {"_target_": "meshtune.components.data.mock.random_rows", "count": BATCH_SIZE}
    config = validate(
        {
            "output_dir": "unused",
            "precision": "bf16",
            "model": {"config": workload.model},
            "dataset": rows | {"mean_length": workload.length, "max_length": workload.length},
            "step_scheduler": {"global_batch_size": BATCH_SIZE, "token_budget": workload.token_budget},
            "optimizer": {"lr": LEARNING_RATE},
            "lr_scheduler": {"lr_decay_style": "constant"},
            "peft": {"dim": LORA_RANK} if workload.lora else None,
        }
    )
    trainer = Trainer(config, ModelSource.open(config.model))
    # Drawn on the device. A run draws them on the host, the same for every layout, which takes a minute for 8B.
    for weight in trainer.engine.sharder.tensors.values():
        weight.data.normal_(std=0.02) if weight.ndim > 1 else weight.data.fill_(1)
    trainer.engine.sharder.after_update()

    def step(samples: list[Sample]) -> tuple[float, float]:
        trainer.batches = SameBatch(samples)  # type: ignore[assignment]
        result = trainer.compute_gradients(1)
        trainer.apply_gradients(1, result)
        return result.loss, result.flops

    return step


def plain_step(workload: Workload, device: torch.device) -> Step:
    """Stock transformers and peft with SDPA and fused AdamW, one sample at a time. Trained weights are in fp32."""
    config = AutoConfig.for_model(**workload.model)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if workload.lora else torch.float32)
        if workload.lora:
            import peft

            adapters = peft.LoraConfig(r=LORA_RANK, lora_alpha=32, target_modules="all-linear")
            model = peft.get_peft_model(model, adapters).get_base_model()
    weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, LEARNING_RATE, fused=True)
    per_token = matmul_flops(model.model.layers, config) + matmul_flops(model.lm_head, config)
    per_pair = 12 * config.num_hidden_layers * config.num_attention_heads * config.head_dim

    def step(samples: list[Sample]) -> tuple[float, float]:
        losses = []
        for sample in samples:  # They have equally many labels, so the mean of their means is right.
            input_ids, labels = (
                torch.tensor(array, device=device)[None] for array in (sample.input_ids, sample.labels)
            )
            with torch.autocast(device.type, torch.bfloat16):
                loss = model(input_ids=input_ids, labels=labels, use_cache=False).loss / len(samples)
            loss.backward()
            losses.append(loss.detach())
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        flops = sum(len(sample) * (per_token + per_pair * (len(sample) + 1) / 2) for sample in samples)
        return torch.stack(losses).sum().item(), flops

    return step


TRAINERS = {"meshtune": meshtune_step, "plain": plain_step}


def measure(step: Step, samples: list[Sample], device: torch.device) -> dict[str, float]:
    seconds = []
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    for _ in range(WARM_UP_STEPS + TIMED_STEPS):
        started = time.perf_counter()
        loss, flops = step(samples)
        if device.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
        assert math.isfinite(loss), f"the loss is {loss}"
    typical = statistics.median(seconds[WARM_UP_STEPS:])
    return {
        "tokens_per_second": sum(map(len, samples)) / typical,
        "tflops": flops / typical / 1e12,
        "peak_gib": peak_memory_gib(device),
        "first_step_seconds": seconds[0],
        "step_seconds": typical,
        "loss": loss,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("trainer", choices=TRAINERS)
    parser.add_argument("output", type=Path)
    arguments, device = parser.parse_args(), local_device()
    workload = WORKLOADS[arguments.workload] if device.type == "cuda" else WORKLOADS[arguments.workload].toy()
    warnings = logging.handlers.BufferingHandler(1000)
    warnings.setLevel(logging.WARNING)
    logging.getLogger("meshtune").addHandler(warnings)

    step = TRAINERS[arguments.trainer](workload, device)
    results: list[dict[str, Any]] = []
    for shared in (False, True):
        case = {"workload": workload.name, "trainer": arguments.trainer, "shared_prefix": shared}
        results.append(case | measure(step, workload.samples(shared), device))
        arguments.output.write_text(json.dumps(results))
    # Each says that something faster was lost, which must not pass for the trainer's speed.
    if warnings.buffer:
        raise SystemExit("\n".join(entry.getMessage() for entry in warnings.buffer))


if __name__ == "__main__":
    main()
