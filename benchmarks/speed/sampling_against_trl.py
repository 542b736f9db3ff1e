"""Whole GRPO steps beside TRL's, and an evaluation beside stock `generate`. Exits 1 if the greedy replies differ.

python benchmarks/speed/sampling_against_trl.py DATA_FOLDER [--parts sums banking77 evaluation] [a.b=value ...]
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from itertools import product, takewhile
from pathlib import Path
from statistics import mean
from typing import Any

import datasets
import torch
import transformers
import trl
from torch.nn.utils.rnn import pad_sequence
from trl_side import load_model, shared_arguments
from turns import Turn, now, worker
from workloads import workload_config

from meshtune import load_config
from meshtune.components.config.schema import Config
from meshtune.components.data.formats.prompts import KeptRow
from meshtune.components.generation.requests import Decoding
from meshtune.components.model.source import ModelSource
from meshtune.components.parallel.mesh import local_device
from meshtune.recipes.choices import batches_of, compute_dtype, corpus_of
from meshtune.recipes.trainer import Trainer

PARTS = ("sums", "banking77", "evaluation")
_NEW_TOKENS, _EVALUATED_ROWS = 12, 300
Chats = list[list[dict[str, str]]]


def arbitrary(completion_ids: list[list[int]], **_: Any) -> list[int]:
    """A reward that differs within every group, so that meshtune can leave no backward pass out."""
    return [sum(ids) % 997 for ids in completion_ids]


def meshtune_steps(turn: Turn, config: Config) -> None:
    turn.wait()
    trainer = _loaded(config)
    trainer.sampling.speech.stop_ids = ()  # So that all rollouts have one length.
    turn.end()
    for step in range(1, trainer.total_steps + 1):
        turn.wait()
        result = trainer.compute_gradients(step)
        trainer.apply_gradients(step, result)
        turn.end(num_tokens=result.num_tokens)


def trl_trials(turn: Turn, config: Config, prompts: Chats) -> None:
    """The micro-batch doubles until that is slower."""
    turn.wait()
    size, found, model = 1, {}, load_model(config)
    while size <= config.method.num_generations * len(prompts):
        times: list[float] = []
        _trl_trainer(model, config, [prompts], size, lambda times=times, **_: times.append(now())).train()
        found[size] = times[-1] - times[0]
        if found[size] > min(found.values()):
            break
        size *= 2
    turn.end(trials=found)


def trl_steps(turn: Turn, config: Config, batches: list[Chats], micro_batch: int) -> None:
    turn.wait()
    trainer = _trl_trainer(
        load_model(config), config, batches, micro_batch, lambda **facts: (turn.end(**facts), turn.wait())
    )
    trainer.train()


def _trl_trainer(model: Any, config: Config, batches: list[Chats], micro_batch: int, on_step: Callable) -> Any:
    class Hooks(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            on_step(num_tokens=0)

        def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
            if "loss" in logs:
                on_step(num_tokens=logs["num_tokens"])

    shared = shared_arguments(config, _dtype(config) == torch.bfloat16)
    arguments = trl.GRPOConfig(
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=config.method.num_generations * len(batches[0]) // micro_batch,
        gradient_checkpointing=False,
        num_generations=config.method.num_generations,
        max_completion_length=config.generation.max_new_tokens,
        generation_kwargs={"min_new_tokens": config.generation.max_new_tokens},
        shuffle_dataset=False,
        **{key: value for key, value in shared.items() if key not in ("max_length", "train_sampling_strategy")},
    )
    rows = datasets.Dataset.from_list([{"prompt": chat} for batch in batches for chat in batch])
    trainer = trl.GRPOTrainer(model, arbitrary, arguments, rows, callbacks=[Hooks()])
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def compare_grpo(name: str, config: Config) -> None:
    source = ModelSource.open(config.model)
    order, steps = batches_of(config, corpus_of(config, source)), range(1, config.step_scheduler.max_steps + 1)
    batches = [[KeptRow.loads(sample.row).chat for sample in order[step]] for step in steps]
    with worker(trl_trials, config, batches[0][:1] if name == "banking77" else batches[0]) as one_turn:
        trials = one_turn()["trials"]
    best = min(trials, key=trials.get)
    print("TRL's trials:", "; ".join(f"micro-batch {size}: {seconds:.1f} s" for size, seconds in trials.items()))
    with worker(meshtune_steps, config) as ours, worker(trl_steps, config, batches, best) as theirs:
        ours(), theirs()
        rounds = [(ours(), theirs()) for _ in batches]
    tokens = sum(own["num_tokens"] for own, _ in rounds), rounds[-1][1]["num_tokens"]
    own, other = (mean(side["seconds"] for side in column) for column in zip(*rounds[1:], strict=True))
    ratios = [b["seconds"] / a["seconds"] for a, b in rounds[1:]]
    print(
        f"GRPO on {name}: {own:.2f} s a step, TRL {other:.2f} s at micro-batch {best}: {other / own:.2f}x "
        f"({min(ratios):.2f}-{max(ratios):.2f}). Tokens: {tokens[0]:,} and {tokens[1]:,.0f}. "
        f"Peak GiB: {rounds[-1][0]['memory']:.2f} and {rounds[-1][1]['memory']:.2f}.",
        flush=True,
    )


def meshtune_replies(turn: Turn, config: Config) -> None:
    turn.wait()
    sampling = _loaded(config).sampling
    turn.end()
    turn.wait()
    answers = sampling.held_out_answers()
    prompts, replies = [one.question.ids.tolist() for one in answers], [one.reply.said for one in answers]
    turn.end(prompts=prompts, replies=replies, decoding=Decoding(sampling.speech.stop_ids))


def stock_replies(turn: Turn, config: Config, prompts: list[list[int]], decoding: Decoding) -> None:
    """In order of length, at the batch size that is fastest on the first rows."""
    turn.wait()
    model, stops = load_model(config).to(local_device(), _dtype(config)), list(decoding.stop_ids)
    order = sorted(range(len(prompts)), key=lambda row: len(prompts[row]))

    def replies(rows: list[int]) -> list[list[int]]:
        ids = pad_sequence([torch.tensor(prompts[row]) for row in rows], True, -1, "left").to(model.device)
        options = {"max_new_tokens": config.generation.max_new_tokens, "eos_token_id": stops, "do_sample": False}
        found = model.generate(ids.clamp(min=0), attention_mask=ids >= 0, pad_token_id=stops[0], **options)
        return [list(takewhile(lambda token: token not in stops, new)) for new in found[:, ids.shape[1] :].tolist()]

    def seconds_per_row(size: int) -> float:
        started = now()
        replies(order[:size])
        return (now() - started) / size

    size = min((4, 8, 16), key=seconds_per_row)
    turn.end(batch_size=size)
    turn.wait()
    found = [reply for start in range(0, len(order), size) for reply in replies(order[start : start + size])]
    turn.end(replies=[reply for _, reply in sorted(zip(order, found, strict=True))])


def compare_evaluation(config: Config) -> bool:
    with worker(meshtune_replies, config) as one_turn:
        _, ours = one_turn(), one_turn()
    with worker(stock_replies, config, ours["prompts"], ours["decoding"]) as one_turn:
        start, theirs = one_turn(), one_turn()
    same = mean(a == b for a, b in zip(ours["replies"], theirs["replies"], strict=True))
    print(
        f"Evaluating {len(ours['replies'])} rows: {ours['seconds']:.1f} s, stock generate {theirs['seconds']:.1f} s in "
        f"batches of {start['batch_size']}: {theirs['seconds'] / ours['seconds']:.1f}x. {same:.1%} of the replies are "
        f"equal. Peak GiB: {ours['memory']:.2f} and {theirs['memory']:.2f}."
    )
    return same >= (0.99 if _dtype(config) == torch.float32 else 0.5)  # A near tie may fall either way.


def _loaded(config: Config) -> Trainer:
    trainer = Trainer(config, ModelSource.open(config.model))
    trainer.load_initial_weights()
    return trainer


def _dtype(config: Config) -> torch.dtype:
    return compute_dtype(config, local_device().type)


def config_of(part: str, arguments: argparse.Namespace, overrides: list[str], folder: Path) -> Config:
    keys = workload_config("banking77", arguments.data, arguments.model, folder, []).model_dump(mode="json")
    keys["generation"]["max_new_tokens"] = _NEW_TOKENS
    if part == "evaluation":
        keys["validation_dataset"] = {"path": str(arguments.data / "banking77_test.csv")}
        keys["evaluation"] = {"metrics": ["exact_match"], "limit": _EVALUATED_ROWS}
        return load_config(keys, overrides)
    if part == "sums":
        rows = [
            {"prompt": f"What is {a}+{b}? Answer with only the number."} for a, b in product(range(1, 10), repeat=2)
        ]
        (folder / "sums.json").write_text(json.dumps(rows))
        keys["dataset"] = {"path": str(folder / "sums.json")}
    keys["method"] = {"name": "grpo", "rewards": [f"{__file__}:arbitrary"]}
    keys["step_scheduler"] = {"global_batch_size": 4 if part == "sums" else 2, "max_steps": 1 + arguments.steps}
    return load_config(keys, overrides)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, help="a folder with banking77_train.csv and banking77_test.csv")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one that warms up")
    arguments, overrides = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        configs = {part: config_of(part, arguments, overrides, Path(folder)) for part in arguments.parts}
        evaluation = configs.pop("evaluation", None)
        for name, config in configs.items():
            compare_grpo(name, config)
        return int(evaluation is not None and not compare_evaluation(evaluation))


if __name__ == "__main__":
    sys.exit(main())
