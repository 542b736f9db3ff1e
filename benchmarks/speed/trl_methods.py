"""TRL's trainers for preferences, reward models and distillation, on given token ids, in given global batches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import datasets
import torch
import transformers
import trl
from trl.experimental import cpo, gkd, orpo
from trl_side import load_model, shared_arguments
from turns import Turn, now

from meshtune.components.config.schema import Config
from meshtune.components.data.sample import Sample

Rows = list[dict[str, Any]]


class Settings(NamedTuple):
    micro_batch: int
    precompute: bool | None
    """None for a method that has no reference."""

    def __str__(self) -> str:
        reference = {None: "", True: ", reference ahead", False: ", reference in each step"}[self.precompute]
        return f"micro-batch {self.micro_batch}{reference}"


def as_rows(method: str, samples: list[Sample]) -> Rows:
    """A token after the last label, such as the template's closing newline, would be a label to DPO and KTO."""
    prompts = [sample.input_ids[: sample.prompt_length].tolist() for sample in samples]
    replies = [sample.labels[sample.labels >= 0].tolist() for sample in samples]
    if method in ("simpo", "orpo"):
        return list(map(_as_tokenized_pair, prompts[::2], replies[::2], replies[1::2]))
    whole = [sample.input_ids.tolist() for sample in samples]
    columns = {
        "dpo": {"prompt_ids": prompts[::2], "chosen_ids": replies[::2], "rejected_ids": replies[1::2]},
        "reward": {"chosen_ids": whole[::2], "rejected_ids": whole[1::2]},
        "distill": {"input_ids": whole, "labels": [sample.labels.tolist() for sample in samples]},
        "kto": {
            "prompt_ids": prompts,
            "completion_ids": replies,
            "KL_completion_ids": replies[-1:] + replies[:-1],
            "label": [bool(sample.rating) for sample in samples],
        },
    }[method]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _as_tokenized_pair(prompt: list[int], chosen: list[int], rejected: list[int]) -> dict[str, Any]:
    """These trainers look at the text columns before they tokenize, so those have to exist."""
    row: dict[str, Any] = dict.fromkeys(("prompt", "chosen", "rejected"), "")
    for side, reply in {"prompt": [], "chosen": chosen, "rejected": rejected}.items():
        ids = prompt + reply
        row |= {f"{side}_input_ids": ids, f"{side}_attention_mask": [1] * len(ids)}
        row |= {f"{side}_labels": [-100] * len(prompt) + reply} if reply else {}
    return row


def find_best_settings(turn: Turn, config: Config, rows: Rows, bf16: bool) -> None:
    """The micro-batch doubles until that is slower. The best is then also tried with the reference in each step."""
    turn.wait()

    def seconds(settings: Settings, rows: Rows) -> float:
        times: list[float] = []
        trainer = _trainer(load_model(config), config, [rows], settings, bf16, lambda **_: times.append(now()))
        trainer.train()
        return times[-1] - times[-2] + trainer.reference_seconds

    precompute = True if config.method.name in ("dpo", "kto") else None
    size, previous, found = 2 if config.method.name == "kto" else 1, float("inf"), {}  # KTO refuses 1.
    seconds(Settings(size, precompute), rows[:size])
    while size <= len(rows):
        settings = Settings(size, precompute)
        found[settings] = seconds(settings, rows)
        if found[settings] > previous:
            break
        size, previous = 2 * size, found[settings]
    if precompute:
        settings = min(found, key=found.get)._replace(precompute=False)
        found[settings] = seconds(settings, rows)
    turn.end(trials=found)


def trl_steps(
    turn: Turn, config: Config, batches: list[Rows], settings: Settings, bf16: bool, adapters: dict[str, Any]
) -> None:
    def next_turn(**facts: Any) -> None:
        turn.end(**facts)
        turn.wait()

    turn.wait()
    _trainer(load_model(config, adapters), config, batches, settings, bf16, next_turn).train()


class _OnTokens:
    reference_seconds = 0.0

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset

    def tokenize_row(self, row: Any) -> Any:
        return row

    def _precompute_ref_logps(self, *arguments: Any) -> Any:
        started = now()
        dataset = super()._precompute_ref_logps(*arguments)
        self.reference_seconds = now() - started
        return dataset


_CLASSES = {
    "dpo": (trl.DPOTrainer, trl.DPOConfig),
    "simpo": (cpo.CPOTrainer, cpo.CPOConfig),
    "orpo": (orpo.ORPOTrainer, orpo.ORPOConfig),
    "kto": (trl.KTOTrainer, trl.KTOConfig),
    "reward": (trl.RewardTrainer, trl.RewardConfig),
    "distill": (gkd.GKDTrainer, gkd.GKDConfig),
}


def _trainer(
    model: Any, config: Config, batches: list[Rows], settings: Settings, bf16: bool, on_step: Callable[..., None]
) -> Any:
    class Hooks(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            on_step(reference_seconds=trainer.reference_seconds)

        def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
            if "loss" in logs:
                on_step(loss=logs["loss"], metrics=logs)

    keys, parts = {}, {}
    if config.method.name == "distill":  # The forward KL on the data's replies.
        teacher = transformers.AutoModelForCausalLM.from_pretrained(config.method.teacher, dtype=torch.float32)
        keys, parts = {"lmbda": 0, "beta": 0}, {"teacher_model": teacher, "data_collator": _padded}
    elif config.method.name in ("simpo", "orpo"):
        keys = {"beta": config.method.beta, "max_length": config.dataset.max_length, "remove_unused_columns": False}
        if config.method.name == "simpo":
            keys |= {"loss_type": "simpo", "simpo_gamma": config.method.gamma, "cpo_alpha": 0}
        tokenizer = transformers.AutoTokenizer.from_pretrained(config.model.pretrained_model_name_or_path)
        parts = {"processing_class": tokenizer}
    elif settings.precompute is not None:
        keys = {"precompute_ref_log_probs": settings.precompute}
        parts = {"ref_model": None if settings.precompute or config.peft else load_model(config)}
    datasets.disable_progress_bars()
    trainer_class, config_class = _CLASSES[config.method.name]
    arguments = config_class(
        per_device_train_batch_size=settings.micro_batch,
        gradient_accumulation_steps=len(batches[0]) // settings.micro_batch,
        gradient_checkpointing=False,
        **shared_arguments(config, bf16) | keys,
    )
    rows = datasets.Dataset.from_list([row for batch in batches for row in batch])
    on_tokens = type(trainer_class.__name__, (_OnTokens, trainer_class), {})
    trainer = on_tokens(model, args=arguments, train_dataset=rows, callbacks=[Hooks()], **parts)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _padded(rows: Rows) -> dict[str, torch.Tensor]:
    ids, labels = (
        torch.nn.utils.rnn.pad_sequence([torch.tensor(row[key]) for row in rows], batch_first=True, padding_value=-100)
        for key in ("input_ids", "labels")
    )
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long(), "labels": labels}
