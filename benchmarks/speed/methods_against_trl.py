"""Preferences, a reward model and distillation in meshtune and in TRL, on the same token ids. Exits 1 if losses differ.

python benchmarks/speed/methods_against_trl.py DATA_FOLDER [--methods dpo kto] [a.b=value ...]
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import mean

import torch
from against_trl import LOSS_TOLERANCE
from trl_methods import as_rows, find_best_settings, trl_steps
from turns import WARM_UP_STEPS, meshtune_steps, worker

from meshtune import load_config
from meshtune.components.config.method import SftConfig
from meshtune.components.config.schema import Config
from meshtune.components.data.batching.global_batch import GlobalBatches
from meshtune.components.model.build import build_empty
from meshtune.components.model.source import ModelSource
from meshtune.recipes.choices import compute_dtype, corpus_of, named_reference

METHODS = ("dpo", "simpo", "orpo", "kto", "reward", "distill")
_ROWS_IN_A_TRIAL = 8
# TRL takes KTO's baseline over each micro-batch, so its loss is another.
_KTO_TOLERANCE = 1e-2


def compare(config: Config) -> tuple[str, bool]:
    source, method = ModelSource.open(config.model), config.method.name
    corpus = corpus_of(config, source)
    order = GlobalBatches(corpus.train, config.step_scheduler.global_batch_size, config.seed)
    batches = [as_rows(method, order[step]) for step in range(1, config.step_scheduler.max_steps + 1)]
    dtype = compute_dtype(config, "cuda" if torch.cuda.is_available() else "cpu")
    with worker(find_best_settings, config, batches[0][:_ROWS_IN_A_TRIAL], dtype == torch.bfloat16) as one_turn:
        trials = one_turn()["trials"]
    print("TRL's trials:", "; ".join(f"{key}: {seconds:.1f} s" for key, seconds in trials.items()), flush=True)
    best = min(trials, key=trials.get)
    with worker(meshtune_steps, config) as ours:
        starts = [ours()]
        with worker(trl_steps, config, batches, best, dtype == torch.bfloat16, starts[0]["adapters"]) as trl:
            starts.append(trl())
            rounds = [(ours(), trl()) for _ in batches]
    if method == "distill":
        starts[0]["reference_seconds"] = 0  # That was loading the teacher.
        teacher = build_empty(named_reference(config, source, corpus)).num_parameters() * dtype.itemsize / 2**30
        compare_memory_with_sft(config, rounds[-1][0]["memory"], teacher)

    ahead = [start["reference_seconds"] / len(batches) for start in starts]
    timed = [[side["seconds"] + share for side, share in zip(both, ahead, strict=True)] for both in rounds]
    timed, rows = timed[WARM_UP_STEPS:], len(batches[0])
    own, theirs = (mean(column) for column in zip(*timed, strict=True))
    ratios = [b / a for a, b in timed]
    difference = max(abs(a["loss"] / b["loss"] - 1) for a, b in rounds)
    if method == "orpo":  # TRL's cross-entropy includes the prompt, so the weights are the same only in the first step.
        a, b = (side["metrics"]["log_odds_ratio"] for side in rounds[0])
        difference = abs(a / b - 1)
    cells = [
        method + ", LoRA" * bool(config.peft),
        f"{rows / own:.2f}",
        f"{rows / theirs:.2f}",
        f"{theirs / own:.2f} ({min(ratios):.2f}-{max(ratios):.2f})",
        f"{mean(a['num_computed_tokens'] / a['num_tokens'] for a, _ in rounds):.0%}",
        " / ".join(f"{side['memory']:.2f}" for side in rounds[-1]),
        f"{difference:.0e}",
        str(best),
    ]
    return f"| {' | '.join(cells)} |", difference <= max(LOSS_TOLERANCE[dtype], _KTO_TOLERANCE * (method == "kto"))


def compare_memory_with_sft(config: Config, peak: float, teacher: float) -> None:
    with worker(meshtune_steps, config.model_copy(update={"method": SftConfig()})) as one_turn:
        alone = [one_turn() for _ in range(config.step_scheduler.max_steps + 1)][-1]["memory"]
    print(
        f"Distillation peaks at {peak:.2f} GiB: {peak / (alone + teacher):.2f} times the {alone:.2f} of SFT on the "
        f"same batches and the {teacher:.2f} of the teacher's weights.",
        flush=True,
    )


def config_of(method: str, arguments: argparse.Namespace, overrides: list[str], folder: Path) -> Config:
    path = arguments.data / "polite_pairs.json"
    if method in ("kto", "distill"):  # For KTO, every other row has the rejected reply.
        pairs, path = json.loads(path.read_text(encoding="utf-8")), folder / f"{method}.json"
        labels = [method == "distill" or index % 2 == 0 for index in range(len(pairs))]
        rows = [
            {"instruction": pair["instruction"], "input": pair["input"], "label": label}
            | {"output": pair["chosen" if label else "rejected"]}
            for pair, label in zip(pairs, labels, strict=True)
        ]
        path.write_text(json.dumps(rows))
    keys = {
        "model": {"pretrained_model_name_or_path": arguments.model},
        "method": {"name": method} | ({"teacher": arguments.teacher} if method == "distill" else {}),
        "dataset": {"path": str(path)},
        "step_scheduler": {"global_batch_size": 16, "max_steps": WARM_UP_STEPS + arguments.steps},
        "optimizer": {"lr": 5e-6, "weight_decay": 0.0},
        "lr_scheduler": {"lr_decay_style": "constant"},
    }
    return load_config(keys, overrides)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, help="a folder with polite_pairs.json")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after those that warm up")
    arguments, overrides = parser.parse_known_args()
    lines, differing = [], []
    with tempfile.TemporaryDirectory() as folder:
        for method in arguments.methods:
            line, agree = compare(config_of(method, arguments, overrides, Path(folder)))
            print(line, flush=True)
            lines.append(line)
            differing += [] if agree else [method]
    print(
        "\n| Method | meshtune, rows/s | TRL, rows/s | Ratio | Tokens computed | Peak GiB, meshtune / TRL "
        "| Loss difference | TRL's best |",
        "|---" * 8 + "|",
        *lines,
        sep="\n",
    )
    if differing:
        print(f"The losses of {', '.join(differing)} differ, so the two did not train the same thing.", file=sys.stderr)
    return 1 if differing else 0


if __name__ == "__main__":
    sys.exit(main())
