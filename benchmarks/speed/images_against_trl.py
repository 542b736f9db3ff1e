"""meshtune and TRL side by side on questions about images, with the tower frozen. Exits 1 if their losses differ.

python benchmarks/speed/images_against_trl.py [--steps N] [--images N] [a.b=value ...]
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import datasets
import torch
import transformers
from against_trl import LOSS_TOLERANCE, loss_difference
from trl import SFTConfig, SFTTrainer
from trl_side import shared_arguments
from turns import WARM_UP_STEPS, Turn, meshtune_steps, now, worker

from meshtune import load_config
from meshtune.components.config.schema import Config
from meshtune.components.model.source import ModelSource
from meshtune.components.model.tower import encoders
from meshtune.recipes.choices import batches_of, compute_dtype, corpus_of

sys.path.append(str(Path(__file__).parents[2] / "examples" / "demo"))
from shapes import write_questions

Rows = list[dict[str, Any]]
_EPS = 1e-3


def trl_steps(turn: Turn, config: Config, batches: list[Rows], sizes: list[int], bf16: bool) -> None:
    """Its first turn finds the fastest micro-batch. TRL refuses packing and padding-free batches with images."""
    turn.wait()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    seconds = {}
    for size in sizes:
        times: list[float] = []
        trainer = _trainer(config, [batches[0][: max(sizes)]], size, bf16, lambda times=times, **_: times.append(now()))
        trainer.train()
        seconds[size] = times[-1] - times[0]

    def next_turn(**facts: Any) -> None:
        turn.end(**facts, seconds_by_micro_batch=seconds)
        turn.wait()

    del trainer
    _trainer(config, batches, min(seconds, key=seconds.__getitem__), bf16, next_turn).train()


def _trainer(config: Config, batches: list[Rows], micro_batch: int, bf16: bool, notify: Any) -> SFTTrainer:
    class Hooks(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            notify()

        def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
            if "loss" in logs:
                notify(loss=logs["loss"])

    name = config.model.pretrained_model_name_or_path
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    for encoder in encoders(model).values():
        encoder.requires_grad_(False)
    arguments = SFTConfig(
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=len(batches[0]) // micro_batch,
        gradient_checkpointing=False,
        adam_epsilon=_EPS,
        remove_unused_columns=False,
        **shared_arguments(config, bf16),
    )
    trainer = SFTTrainer(
        model,
        arguments,
        train_dataset=datasets.Dataset.from_list([row for batch in batches for row in batch]),
        processing_class=transformers.AutoProcessor.from_pretrained(name, backend="pil", **config.model.processor),
        callbacks=[Hooks()],
    )
    collate = trainer.data_collator

    def with_our_labels(rows: Rows) -> dict[str, Any]:
        """TRL's own would also train on the line break after a reply's last token."""
        batch = collate(rows)
        for labels, row in zip(batch["labels"], rows, strict=True):
            labels[:] = torch.tensor(row["labels"] + [-100] * (len(labels) - len(row["labels"])))
        return batch

    trainer.data_collator = with_our_labels
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def compare(folder: Path, questions: int, images: int, steps: int, overrides: list[str]) -> tuple[str, bool]:
    size, file = images * questions, folder / f"{questions}.jsonl"
    rows = write_questions(file, images * (WARM_UP_STEPS + steps), questions, seed=0)
    own = [f"dataset.path={file}", "dataset.shuffle=false", f"step_scheduler.global_batch_size={size}"]
    own += ["dataset.prompt='{question}'", "dataset.completion='{answer}'"]
    # With its default eps, Adam blows rounding in tiny gradients up to whole updates, and a step has few labels.
    own += ["optimizer.weight_decay=0", f"optimizer.eps={_EPS}"]
    config = load_config(
        "smolvlm_cpu", [*own, "lr_scheduler={lr_decay_style: constant, lr_warmup_steps: 0}", *overrides]
    )
    order = batches_of(config, corpus_of(config, ModelSource.open(config.model)))
    samples = [sample for step in range(WARM_UP_STEPS + steps) for sample in order[step + 1]]
    chats = [
        {
            "messages": [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}],
            "images": [str(folder / row["image"])],
            "labels": sample.labels.tolist(),
        }
        for row, sample in zip(rows, samples, strict=True)
    ]
    batches = [chats[start : start + size] for start in range(0, len(chats), size)]
    dtype = compute_dtype(config, "cuda" if torch.cuda.is_available() else "cpu")
    sizes = [one for one in (1, 2, 4, 8, 16, 32) if images % one == 0]
    with (
        worker(meshtune_steps, config) as ours,
        worker(trl_steps, config, batches, sizes, dtype != torch.float32) as trl,
    ):
        ours()
        trials = trl()["seconds_by_micro_batch"]
        rounds = [{"trl": trl(), "meshtune": ours()} for _ in batches]
    timed, difference = rounds[WARM_UP_STEPS:], loss_difference({"rounds": rounds})
    ratios = [step["trl"]["seconds"] / step["meshtune"]["seconds"] for step in timed]
    cells = [
        questions,
        *(f"{median(size / step[side]['seconds'] for step in timed):.2f}" for side in ("meshtune", "trl")),
        f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})",
        f"{timed[-1]['meshtune']['memory']:.2f} / {timed[-1]['trl']['memory']:.2f}",
        f"{difference:.0e}",
        min(trials, key=trials.get),
    ]
    return f"| {' | '.join(map(str, cells))} |", difference <= LOSS_TOLERANCE[dtype]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="timed steps")
    parser.add_argument("--images", type=int, default=4, help="in each step")
    parser.add_argument("--questions", type=int, nargs="+", default=[1, 5], help="about each image")
    arguments, overrides = parser.parse_known_args()
    print(
        "| Questions per image | meshtune, rows/s | TRL, rows/s | Ratio | Peak GiB, meshtune / TRL | Loss difference "
        "| TRL's best micro-batch |",
        "|---" * 7 + "|",
        sep="\n",
    )
    agree = True
    with tempfile.TemporaryDirectory() as folder:
        for questions in arguments.questions:
            line, is_equal = compare(Path(folder), questions, arguments.images, arguments.steps, overrides)
            print(line, flush=True)
            agree &= is_equal
    if not agree:
        print("The losses differ, so the two did not train the same thing.", file=sys.stderr)
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
