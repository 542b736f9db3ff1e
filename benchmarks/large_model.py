"""Memory per rank to load and export a 1.1B model, and the stall of a save:  python benchmarks/large_model.py

Memory is the peak above the bare process, which has imported everything. It needs about 12 GiB of memory and of disk.
The optimizer has taken no step, so a checkpoint holds the fp32 weights alone; Adam's moments would triple it.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import torch
from measure import PeakMemory, run_workers
from transformers import AutoModelForCausalLM, LlamaConfig

import meshtune

MODEL = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_key_value_heads": 4}
LAYOUTS = [(1, "fsdp2"), (4, "fsdp2"), (4, "megatron_fsdp")]


def measure_rank(folder: Path, strategy: str) -> None:
    recipe = meshtune.FinetuneRecipe(meshtune.load_config(folder / "job.yaml", [f"distributed.strategy={strategy}"]))
    cpu = torch.device("cpu")
    with PeakMemory(cpu) as load:
        recipe.setup()
    trainer, record = recipe._trainer, recipe._record
    record.open()
    with PeakMemory(cpu) as export:
        record.export()

    started = time.monotonic()
    record.end_step(1, save=True)
    stall = time.monotonic() - started
    record.close()
    figures = trainer.mesh.max(load.rise_gib, export.peak_gib - load.start_gib, stall, time.monotonic() - started)
    if trainer.mesh.rank == 0:
        (folder / "result.json").write_text(json.dumps(figures))


def save_model(folder: Path) -> float:
    """Returns the model's size in fp32, in GiB."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**MODEL), dtype=torch.bfloat16)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.detach().copy_(0.02 * torch.randn(parameter.shape[-1]))
    model.save_pretrained(folder)
    return model.num_parameters() * 4 / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    if worker := parser.parse_args().worker:
        measure_rank(Path(worker[0]), worker[1])
        os._exit(0)

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        size = save_model(folder / "model")
        (folder / "rows.jsonl").write_text('{"input_ids": [1, 2, 3]}\n')
        job = {
            "output_dir": str(folder / "run"),
            "overwrite": True,
            "model": {"pretrained_model_name_or_path": str(folder / "model")},
            "dataset": {"path": str(folder / "rows.jsonl")},
        }
        (folder / "job.yaml").write_text(json.dumps(job))
        print(f"The model is {size:.2f} GiB in fp32.\n")
        print(
            "| Ranks | Sharder | Load (GiB) | Export (GiB) | Stall per save (s) | Blocking save (s) |\n"
            + "|---" * 6
            + "|"
        )
        for ranks, strategy in LAYOUTS:
            load, export, stall, blocking = run_workers(
                ranks, folder, [__file__, "--worker", scratch, strategy], gpus=False
            )
            memory = " | ".join(f"{gib:.2f} ({gib / size:.0%})" for gib in (load, export))
            print(f"| {ranks} | {strategy} | {memory} | {stall:.1f} | {blocking:.1f} |", flush=True)


if __name__ == "__main__":
    main()
