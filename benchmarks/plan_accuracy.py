"""`meshtune plan`'s peak against the one that `meshtune train` measures:  python benchmarks/plan_accuracy.py [CASE ...]

Both run as a user would run them, on the CPU, with the default allocator. The models have random weights. Two steps
are enough, because the second is the first with the optimizer's state in memory. Exits with 1 beyond 15%.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

TOLERANCE = 0.15


def model(model_type: str, vocabulary: int, hidden: int, layers: int, **others: object) -> dict[str, object]:
    sizes = {"vocab_size": vocabulary, "hidden_size": hidden, "num_hidden_layers": layers, "num_attention_heads": 8}
    return {"model_type": model_type, **sizes, **others}


LLAMA = model("llama", 32000, 512, 12, intermediate_size=2048, num_key_value_heads=2, tie_word_embeddings=True)
QWEN = model("qwen3", 16000, 256, 16, intermediate_size=1024, num_key_value_heads=4, head_dim=32)
GPT2 = model("gpt2", 50257, 384, 10, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
MIXTRAL = model("mixtral", 8000, 384, 8, intermediate_size=1024, num_key_value_heads=2, num_local_experts=8)
GEMMA = model("gemma2", 24000, 384, 8, intermediate_size=1536, num_key_value_heads=4, head_dim=48)
DEEP = model("qwen2", 49152, 384, 24, intermediate_size=1024, num_key_value_heads=2, tie_word_embeddings=True)
WIDE = model("llama", 8000, 1024, 16, intermediate_size=4096, num_key_value_heads=2)
# Ranks, model, samples per step, their length, overrides.
CASES = {
    "full": (1, LLAMA, 8, 100, ""),
    "lora": (1, GPT2, 2, 500, "peft.dim=8 step_scheduler.local_batch_size=2"),
    "recompute": (1, QWEN, 1, 1500, "distributed.activation_checkpointing=true"),
    "fsdp2": (2, MIXTRAL, 4, 100, ""),
    "tp": (2, LLAMA, 2, 300, "distributed.tp_size=2 distributed.sequence_parallel=true"),
    "cp": (2, QWEN, 1, 1200, "distributed.cp_size=2 distributed.strategy=megatron_fsdp"),
    "ddp": (2, LLAMA, 2, 50, "distributed.strategy=ddp precision=bf16"),
    # The estimate's allowance for the allocator was fitted to the cases above, and not to these.
    "pp": (2, GEMMA, 4, 150, "distributed.pp_size=2 step_scheduler.local_batch_size=1"),
    "deep": (2, DEEP, 4, 60, ""),
    "ep": (2, MIXTRAL, 4, 100, "distributed.ep_size=2"),
    "ep-tp": (2, MIXTRAL, 2, 300, "distributed.ep_size=2 distributed.tp_size=2"),
    "ep-qlora": (2, MIXTRAL, 4, 200, "distributed.ep_size=2 peft=lora quantization.load_in_4bit=true"),
    "qlora": (1, WIDE, 2, 100, "peft=lora quantization.load_in_4bit=true"),
    "fp8": (1, LLAMA, 4, 100, "fp8.enabled=true"),
}


def meshtune(folder: Path, *words: str) -> str:
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "MESHTUNE_CACHE": str(folder)}
    command = [sys.executable, "-m", "meshtune", *words, "--config=job.yaml"]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


def planned_and_measured(folder: Path, case: str) -> tuple[dict[str, float], float]:
    ranks, settings, samples, length, overrides = CASES[case]
    generator = np.random.default_rng(0)
    lengths = generator.integers(length * 0.8, length + 1, 2 * samples)
    rows = (json.dumps({"input_ids": generator.integers(0, 8000, size).tolist()}) + "\n" for size in lengths)
    (folder / "rows.jsonl").write_text("".join(rows))
    config = {
        "output_dir": "run",
        "model": {"config": settings},
        "dataset": {"path": "rows.jsonl"},
        "step_scheduler": {"global_batch_size": samples},
        "checkpoint": {"enabled": False},
    }
    (folder / "job.yaml").write_text(json.dumps(config))
    plan = meshtune(folder, "plan", f"--world-size={ranks}", *overrides.split())
    meshtune(folder, "train", f"--nproc-per-node={ranks}", *overrides.split())
    last_step = json.loads((folder / "run/metrics.jsonl").read_text().splitlines()[-1])
    parts = {name: float(size) for name, size in re.findall(r"^(\w+) +([\d.]+) GiB", plan, re.MULTILINE)}
    return parts, last_step["peak_memory_gib"]


def main() -> None:
    print("| Case | Ranks | Model | Runtime (GiB) | Planned (GiB) | Measured (GiB) | Error |\n" + "|---" * 7 + "|")
    errors = []
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            parts, measured = planned_and_measured(Path(folder), case)
        errors.append(parts["peak"] / measured - 1)
        figures = " | ".join(f"{size:.2f}" for size in (parts["runtime"], parts["peak"], measured))
        print(
            f"| {case} | {CASES[case][0]} | {CASES[case][1]['model_type']} | {figures} | {errors[-1]:+.0%} |",
            flush=True,
        )
    sys.exit(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    main()
