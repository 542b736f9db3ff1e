"""DPO in meshtune and in TRL, on the same token ids, with the reference's cost. Exits 1 if their losses differ.

python benchmarks/speed/dpo_against_trl.py DATA_FOLDER [a.b=value ...]
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import datasets
import torch
import transformers
from against_trl import LOSS_TOLERANCE
from trl import DPOConfig, DPOTrainer
from trl_side import load_model, shared_arguments
from turns import WARM_UP_STEPS, Turn, meshtune_steps, now, worker

from meshtune import load_config
from meshtune.components.config.schema import Config
from meshtune.components.data.batching.global_batch import GlobalBatches
from meshtune.components.data.sample import Sample
from meshtune.components.model.source import ModelSource
from meshtune.recipes.choices import compute_dtype, corpus_of

Pairs = list[dict[str, list[int]]]


class Settings(NamedTuple):
    micro_batch: int
    precompute: bool

    def __str__(self) -> str:
        return f"micro-batch {self.micro_batch}, reference {'ahead' if self.precompute else 'in each step'}"


class OnTokens(DPOTrainer):
    reference_seconds = 0.0

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset

    def _precompute_ref_logps(self, *arguments: Any) -> Any:
        started = now()
        dataset = super()._precompute_ref_logps(*arguments)
        self.reference_seconds = now() - started
        return dataset


def trl_trainer(
    model: Any, config: Config, batches: list[Pairs], settings: Settings, bf16: bool, on_step: Callable[..., None]
) -> OnTokens:
    class Hooks(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            on_step(reference_seconds=trainer.reference_seconds)

        def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
            if "loss" in logs:
                on_step(loss=logs["loss"])

    datasets.disable_progress_bars()
    arguments = DPOConfig(
        per_device_train_batch_size=settings.micro_batch,
        gradient_accumulation_steps=len(batches[0]) // settings.micro_batch,
        precompute_ref_log_probs=settings.precompute,
        gradient_checkpointing=False,
        **shared_arguments(config, bf16),
    )
    reference = None if settings.precompute or config.peft else load_model(config)
    rows = datasets.Dataset.from_list([pair for batch in batches for pair in batch])
    trainer = OnTokens(model, reference, arguments, train_dataset=rows, callbacks=[Hooks()])
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def find_best_settings(turn: Turn, config: Config, pairs: Pairs, bf16: bool) -> None:
    """With either kind of reference, the micro-batch doubles until that is slower."""
    turn.wait()

    def seconds(settings: Settings, pairs: Pairs) -> float:
        times: list[float] = []
        trainer = trl_trainer(load_model(config), config, [pairs], settings, bf16, lambda **_: times.append(now()))
        trainer.train()
        return times[-1] - times[-2] + trainer.reference_seconds

    seconds(Settings(2, True), pairs[:2])
    found = {}
    for precompute in (True, False):
        size, previous = 2, float("inf")
        while size <= len(pairs):
            settings = Settings(size, precompute)
            found[settings] = seconds(settings, pairs)
            if found[settings] > previous:
                break
            size, previous = 2 * size, found[settings]
    turn.end(trials=found)


def trl_steps(
    turn: Turn, config: Config, batches: list[Pairs], settings: Settings, bf16: bool, adapters: dict[str, Any]
) -> None:
    def next_turn(**facts: Any) -> None:
        turn.end(**facts)
        turn.wait()

    turn.wait()
    trl_trainer(load_model(config, adapters), config, batches, settings, bf16, next_turn).train()


def as_pair(chosen: Sample, rejected: Sample) -> dict[str, list[int]]:
    """A token after the last label, such as the template's closing newline, would be a label to TRL."""
    replies = [sample.labels[sample.labels >= 0].tolist() for sample in (chosen, rejected)]
    prompt = chosen.input_ids[: (chosen.labels >= 0).argmax()].tolist()
    return {"prompt_ids": prompt, "chosen_ids": replies[0], "rejected_ids": replies[1]}


def compare(config: Config, known: Settings | None) -> tuple[str, bool]:
    corpus = corpus_of(config, ModelSource.open(config.model))
    order = GlobalBatches(corpus.train, config.step_scheduler.global_batch_size, config.seed)
    steps = [order[step] for step in range(1, config.step_scheduler.max_steps + 1)]
    batches = [list(map(as_pair, samples[::2], samples[1::2])) for samples in steps]
    dtype = compute_dtype(config, "cuda" if torch.cuda.is_available() else "cpu")
    bf16, best = dtype == torch.bfloat16, known
    if best is None:
        with worker(find_best_settings, config, batches[0], bf16) as one_turn:
            trials = one_turn()["trials"]
        print("TRL's trials:", "; ".join(f"{key}: {seconds:.1f} s" for key, seconds in trials.items()), flush=True)
        best = min(trials, key=trials.get)
    with worker(meshtune_steps, config) as ours:
        starts = [ours()]
        with worker(trl_steps, config, batches, best, bf16, starts[0]["adapters"]) as trl:
            starts.append(trl())
            rounds = [(ours(), trl()) for _ in batches]

    ahead = [start["reference_seconds"] / len(batches) for start in starts]
    timed = [[side["seconds"] + share for side, share in zip(both, ahead, strict=True)] for both in rounds]
    timed, pairs = timed[WARM_UP_STEPS:], len(batches[0])
    own, theirs = (mean(column) for column in zip(*timed, strict=True))
    ratios = [b / a for a, b in timed]
    difference = max(abs(a["loss"] / b["loss"] - 1) for a, b in rounds)
    cells = [
        "LoRA" if config.peft else "Full",
        f"{pairs / own:.2f}",
        f"{pairs / theirs:.2f}",
        f"{theirs / own:.2f} ({min(ratios):.2f}-{max(ratios):.2f})",
        f"{mean(a['num_computed_tokens'] / a['num_tokens'] for a, _ in rounds):.0%}",
        f"{ahead[0] / own:.0%}",
        " / ".join(f"{side['memory']:.2f}" for side in rounds[-1]),
        f"{difference:.0e}",
        str(best),
    ]
    return f"| {' | '.join(cells)} |", difference <= LOSS_TOLERANCE[dtype]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, help="a folder with polite_pairs.json")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=4, help="timed steps, after those that warm up")
    parser.add_argument("--trl-micro-batch", type=int, help="spare the search, and have TRL's reference score ahead")
    arguments, overrides = parser.parse_known_args()
    keys = {
        "model": {"pretrained_model_name_or_path": arguments.model},
        "method": {"name": "dpo"},
        "dataset": {"path": str(arguments.data / "polite_pairs.json")},
        "step_scheduler": {"global_batch_size": 16, "max_steps": WARM_UP_STEPS + arguments.steps},
        "optimizer": {"lr": 5e-6, "weight_decay": 0.0},
        "lr_scheduler": {"lr_decay_style": "constant"},
    }
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "dpo.yaml")).write_text(json.dumps(keys))
        config = load_config(path, overrides)
    row, agree = compare(config, arguments.trl_micro_batch and Settings(arguments.trl_micro_batch, True))
    print(
        "| Training | meshtune, pairs/s | TRL, pairs/s | Ratio | Tokens computed | Reference's share of the time "
        "| Peak GiB, meshtune / TRL | Loss difference | TRL's best |",
        "|---" * 9 + "|",
        row,
        sep="\n",
    )
    if not agree:
        print("The losses differ, so the two did not train the same thing.", file=sys.stderr)
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
