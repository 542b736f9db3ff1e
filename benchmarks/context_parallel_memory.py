"""Peak memory per rank for one long sequence, at CP1, CP2 and CP4:  python benchmarks/context_parallel_memory.py

Activation memory is the rise of a rank's peak during a forward and backward pass, above what it held before. A short
first step has created the gradients' buffers and the optimizer's state by then.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from measure import PeakMemory, run_workers

import meshtune
from meshtune.components.model.source import ModelSource
from meshtune.recipes.trainer import Trainer

MODEL = {
    "model_type": "llama",
    "vocab_size": 8192,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}


def measure_rank(folder: Path, cp_size: int) -> None:
    config = meshtune.load_config(folder / "job.yaml", [f"distributed.cp_size={cp_size}"])
    trainer = Trainer(config, ModelSource.open(config.model))
    trainer.load_initial_weights()
    trainer.apply_gradients(1, trainer.compute_gradients(1))
    with PeakMemory(trainer.mesh.device) as memory:
        loss = trainer.compute_gradients(2).loss
    peak, rise = trainer.mesh.max(memory.peak_gib, memory.rise_gib)
    if trainer.mesh.rank == 0:
        (folder / "result.json").write_text(json.dumps([peak, rise, loss]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=16384)
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        measure_rank(arguments.worker, int(os.environ["WORLD_SIZE"]))
        os._exit(0)

    with tempfile.TemporaryDirectory() as scratch:
        folder, generator = Path(scratch), np.random.default_rng(0)
        rows = [generator.integers(0, MODEL["vocab_size"], length).tolist() for length in (64, arguments.length)]
        (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
        job = {
            "model": {"config": MODEL},
            "dataset": {"path": str(folder / "rows.jsonl"), "max_length": arguments.length, "shuffle": False},
            "step_scheduler": {"global_batch_size": 1},
        }
        (folder / "job.yaml").write_text(json.dumps(job))
        print("| CP | Peak per rank (GiB) | Activations (GiB) | Against CP1 | Loss |\n|---|---|---|---|---|")
        rises = []
        for cp_size in (1, 2, 4):
            command = [__file__, f"--worker={folder}"]
            peak, rise, loss = run_workers(cp_size, folder, command, gpus=torch.cuda.device_count() >= 4)
            rises.append(rise)
            print(f"| {cp_size} | {peak:.2f} | {rise:.2f} | {rise / rises[0]:.2f} | {loss:.6f} |", flush=True)


if __name__ == "__main__":
    main()
