"""Each axis on two ranks of one thread, against one rank of two threads, and the bytes that a rank sends in a step.

python -m benchmarks.speed.multi_rank [--steps N]

It needs Linux, whose loopback device counts the bytes, and a machine on which nothing else runs.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from meshtune import load_config
from meshtune.components.model.source import ModelSource
from meshtune.recipes.trainer import Trainer
from tests.ranks import run_on_ranks
from tests.tiny_models import write_rows

HIDDEN, LAYERS, KEYS_AND_VALUES, VOCABULARY, CHOSEN = 512, 8, 512, 8192, 2
ROWS, LENGTH = 8, 256
_SIZES = {"hidden_size": HIDDEN, "num_hidden_layers": LAYERS, "num_attention_heads": 8, "num_key_value_heads": 4}
_SIZES |= {"vocab_size": VOCABULARY}
MODELS = {
    "dense": _SIZES | {"model_type": "llama", "intermediate_size": 1536},
    "experts": _SIZES | {"model_type": "mixtral", "intermediate_size": 768, "num_experts_per_tok": CHOSEN},
}
_DDP = "distributed.strategy=ddp"
CASES = {
    "DP2, `ddp`": ("dense", _DDP),
    "DP2, `fsdp2`": ("dense", ""),
    "TP2": ("dense", "distributed.tp_size=2"),
    "CP2, `ddp`": ("dense", f"distributed.cp_size=2 {_DDP}"),
    "PP2": ("dense", "distributed.pp_size=2 step_scheduler.token_budget=256"),
    "EP2, `ddp`": ("experts", f"distributed.ep_size=2 {_DDP}"),
}


class Measured(NamedTuple):
    seconds: float
    sent: float
    """By one rank in one step, with TCP's headers."""
    tokens: int
    loss: float
    in_blocks: int
    in_experts: int
    parameters: int


def least_bytes(name: str, run: Measured) -> float:
    """Between two ranks, a sum costs each the tensor's size, and a gather, a scatter or an exchange half of it."""
    states = run.tokens * HIDDEN
    elements = {
        "DP2, `ddp`": run.parameters,
        # One micro-batch. The blocks are gathered a second time for the backward pass.
        "DP2, `fsdp2`": run.parameters + run.in_blocks / 2,
        # Two sums in each pass of a block, one after the embedding, and one before the head.
        "TP2": (4 * LAYERS + 2) * states,
        "CP2, `ddp`": run.parameters + LAYERS * run.tokens * KEYS_AND_VALUES,
        "PP2": states,
        # There and back in each pass, of a rank's half of the tokens.
        "EP2, `ddp`": run.parameters - run.in_experts + LAYERS * CHOSEN * states,
    }
    return 4 * elements[name]


def _loopback_bytes() -> int:
    line = next(line for line in Path("/proc/net/dev").read_text().splitlines() if line.strip().startswith("lo:"))
    return int(line.partition(":")[2].split()[0])


def measure(keys: dict[str, Any], overrides: str, threads: int) -> Measured:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(threads)
    config = load_config(keys, overrides.split())
    trainer = Trainer(config, ModelSource.open(config.model))
    trainer.load_initial_weights()
    steps = []
    for step in range(1, trainer.total_steps + 1):
        dist.barrier()
        started, before = time.perf_counter(), _loopback_bytes()
        result = trainer.compute_gradients(step)
        trainer.apply_gradients(step, result)
        dist.barrier()
        steps.append((time.perf_counter() - started, (_loopback_bytes() - before) / dist.get_world_size()))
    seconds, sent = map(median, zip(*steps[2:], strict=True))  # The second is the first with the optimizer's state.
    shapes = trainer.engine.sharder.shapes.items()
    sizes = (sum(shape.numel() for name, shape in shapes if part in name) for part in (".layers.", ".experts.", ""))
    return Measured(seconds, sent, result.num_computed_tokens, result.loss, *sizes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="timed steps")
    steps = 2 + parser.parse_args().steps
    ids = np.random.default_rng(0).integers(0, VOCABULARY, (ROWS * steps, LENGTH)).tolist()
    print(
        "| Layout | Tokens/s | Against one rank | MB sent | The least | Loss difference |", "|---" * 6 + "|", sep="\n"
    )
    with tempfile.TemporaryDirectory() as folder:
        file = write_rows(Path(folder, "rows.jsonl"), [{"input_ids": row, "labels": row} for row in ids])
        common = {"dataset": {"path": str(file)}, "step_scheduler": {"global_batch_size": ROWS}, "precision": "fp32"}
        alone: dict[str, Measured] = {}
        for name, (model, overrides) in CASES.items():
            keys = common | {"model": {"config": MODELS[model]}}
            if model not in alone:
                (alone[model],) = run_on_ranks(1, measure, keys, "", 2)
            run, one = run_on_ranks(2, measure, keys, overrides, 1)[0], alone[model]
            cells = f"{run.tokens / run.seconds:.0f}", f"{one.seconds / run.seconds:.2f}", f"{run.sent / 1e6:.0f}"
            cells += f"{least_bytes(name, run) / 1e6:.0f}", f"{abs(run.loss / one.loss - 1):.0e}"
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
