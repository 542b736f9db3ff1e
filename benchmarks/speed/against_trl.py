"""meshtune and TRL side by side on the same token ids, on the CPU or one GPU. Exits 1 if their losses differ.

python benchmarks/speed/against_trl.py DATA_FOLDER [a.b=value ...]
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch
from chart import bar_chart
from trl_side import Settings, find_best_settings, trl_steps
from turns import WARM_UP_STEPS, matmul_peak, meshtune_steps, worker
from workloads import WORKLOADS, argument_parser, workload_config

from meshtune.components.config.schema import Config
from meshtune.components.data.batching.global_batch import GlobalBatches
from meshtune.components.model.source import ModelSource
from meshtune.recipes.choices import compute_dtype, corpus_of

SIDES = ("meshtune", "trl")
LOSS_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 3e-2}


def compare(config: Config, steps: int, dtype: torch.dtype, best: Settings | None) -> dict[str, Any]:
    corpus = corpus_of(config, ModelSource.open(config.model))
    order = GlobalBatches(corpus.train, config.step_scheduler.global_batch_size, config.seed)
    batches = [
        [{"input_ids": sample.input_ids.tolist(), "labels": sample.labels.tolist()} for sample in order[step]]
        for step in range(1, WARM_UP_STEPS + steps + 1)
    ]
    bf16 = dtype == torch.bfloat16
    best = best or search(config, batches[0], bf16)
    rounds = []
    with (
        worker(meshtune_steps, config) as ours,
        worker(trl_steps, config, batches, best, bf16, ours()["adapters"]) as trl,
    ):
        trl()
        for _ in batches:
            theirs, peak = trl(), matmul_peak(dtype)
            rounds.append({"trl": theirs, "meshtune": ours(), "matmul_peak": mean([peak, matmul_peak(dtype)])})
    return {"trl_settings": best, "rounds": rounds}


def search(config: Config, trial: list[dict[str, list[int]]], bf16: bool) -> Settings:
    while not torch.cuda.is_available() and len(trial) > 4 and sum(len(row["labels"]) for row in trial) > 2500:
        trial = trial[: len(trial) // 2]
    with worker(find_best_settings, config, trial, bf16) as one_turn:
        speeds = one_turn()["speeds"]
    print("  TRL's trials, in tokens/s:", "; ".join(f"{key}: {speed:.0f}" for key, speed in speeds.items()), flush=True)
    return max(speeds, key=speeds.get)


def summary(name: str, result: dict[str, Any]) -> str:
    def spread(values: list[float], form: str) -> str:
        return f"{median(values):{form}} ({min(values):{form}}-{max(values):{form}})"

    timed = [(step["meshtune"], step["trl"], step["matmul_peak"]) for step in result["rounds"][WARM_UP_STEPS:]]
    cells = [
        name,
        spread([ours["num_tokens"] / ours["seconds"] for ours, _, _ in timed], ".0f"),
        spread([ours["num_tokens"] / theirs["seconds"] for ours, theirs, _ in timed], ".0f"),
        spread([theirs["seconds"] / ours["seconds"] for ours, theirs, _ in timed], ".2f"),
        f"{mean(ours['num_computed_tokens'] / ours['num_tokens'] for ours, _, _ in timed):.0%}",
        f"{median(ours['flops'] / ours['seconds'] / peak for ours, _, peak in timed):.0%}",
        f"{timed[-1][0]['memory']:.2f} / {timed[-1][1]['memory']:.2f}",
        f"{loss_difference(result):.0e}",
        str(result["trl_settings"]),
    ]
    return f"| {' | '.join(cells)} |"


def speeds_of(result: dict[str, Any]) -> tuple[float, float, float]:
    """The medians of meshtune's tokens per second, of TRL's, and of their ratio."""
    timed = result["rounds"][WARM_UP_STEPS:]
    ours, theirs = ([step["meshtune"]["num_tokens"] / step[side]["seconds"] for step in timed] for side in SIDES)
    return median(ours), median(theirs), median(a / b for a, b in zip(ours, theirs, strict=True))


def loss_difference(result: dict[str, Any]) -> float:
    return max(abs(step["meshtune"]["loss"] / step["trl"]["loss"] - 1) for step in result["rounds"])


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument("--json", type=Path, help="write every step's figures here")
    parser.add_argument("--trl-settings", type=Path, help="an earlier --json file, to spare the search for TRL's best")
    parser.add_argument("--chart", type=Path, help="draw the speeds in this SVG file")
    arguments, overrides = parser.parse_known_args()

    earlier = json.loads(arguments.trl_settings.read_text()) if arguments.trl_settings else {}
    known = {name: Settings(*result["trl_settings"]) for name, result in earlier.items()}
    results, agree = {}, True
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.workload or WORKLOADS:
            print(name, flush=True)
            config = workload_config(name, arguments.data, arguments.model, Path(folder), overrides)
            dtype = compute_dtype(config, "cuda" if torch.cuda.is_available() else "cpu")
            results[name] = compare(config, arguments.steps, dtype, known.get(name))
            agree &= loss_difference(results[name]) <= LOSS_TOLERANCE[dtype]
            print(" ", summary(name, results[name]), flush=True)
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=1))
    print(
        "\n| Workload | meshtune, tokens/s | TRL, tokens/s | Ratio | Tokens computed | Share of matmul peak "
        "| Peak GiB, meshtune / TRL | Loss difference | TRL's best |",
        "|---" * 9 + "|",
        *(summary(name, result) for name, result in results.items()),
        sep="\n",
    )
    if arguments.chart:
        arguments.chart.write_text(bar_chart({name: speeds_of(result) for name, result in results.items()}))
    if not agree:
        print("The losses differ, so the two did not train the same thing.", file=sys.stderr)
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
