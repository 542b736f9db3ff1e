"""The seconds from a command to the end of its first step, for meshtune and TRL, and to the report of a wrong path.

python benchmarks/speed/start_up.py DATA_FOLDER
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TRL = """
import sys, datasets, trl
rows = datasets.load_dataset("json", data_files=sys.argv[1], split="train")
steps = dict(per_device_train_batch_size=1, logging_steps=1, gradient_checkpointing=False, disable_tqdm=True)
settings = trl.SFTConfig(sys.argv[2], use_cpu=True, bf16=False, report_to=[], **steps)
trl.SFTTrainer(sys.argv[3], settings, train_dataset=rows).train()
"""


def seconds_until(word: str, command: list[str], cache: Path) -> float:
    variables = {"MESHTUNE_CACHE": str(cache), "HF_DATASETS_CACHE": str(cache), "CUDA_VISIBLE_DEVICES": ""}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "env": os.environ | variables}
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, "-u", *command], **options) as process:
        if not any(word in line for line in process.stdout):
            sys.exit(f"{command} has not printed {word}.")
        seconds = time.perf_counter() - started
        process.kill()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of gsm8k_train.jsonl")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    found: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "chats.jsonl")
        rows = list(map(json.loads, (arguments.data / "gsm8k_train.jsonl").read_text().splitlines()))
        turns = {"user": "question", "assistant": "answer"}
        chats = ({"messages": [{"role": role, "content": row[key]} for role, key in turns.items()]} for row in rows)
        file.write_text("".join(json.dumps(chat) + "\n" for chat in chats))
        ours = ["-m", "meshtune", "train", "--config=smollm2_cpu", "--overwrite"]
        ours += [f"output_dir={folder}/run", "step_scheduler.global_batch_size=1"]
        sides = {"meshtune": [*ours, f"dataset.path={file}"], "TRL": ["-c", _TRL, str(file), f"{folder}/trl", MODEL]}
        for side, command in sides.items():  # Otherwise the first to run would pay for reading the libraries from disk.
            seconds_until("grad_norm", command, Path(folder, f"{side}-warm-up"))
        for number in range(arguments.rounds):
            for state in ("new data", "cached data"):
                for side, command in sides.items():
                    seconds = seconds_until("grad_norm", command, Path(folder, f"{side}-{number}"))
                    found.setdefault(f"{side}, {state}", []).append(seconds)
            wrong = seconds_until("no file matches", [*ours, "dataset.path=gone.jsonl"], Path(folder))
            found.setdefault("meshtune, a wrong path", []).append(wrong)
    print(f"{len(rows):,} rows")
    for name, seconds in found.items():
        print(f"{name}: {median(seconds):.1f} s ({min(seconds):.1f}-{max(seconds):.1f})")


if __name__ == "__main__":
    main()
