"""TRL's `SFTTrainer` on given token ids, in given global batches."""

import tempfile
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import datasets
import peft
import torch
import transformers
from trl import SFTConfig, SFTTrainer
from turns import Turn, now

from meshtune.components.config.schema import Config
from meshtune.components.parallel.mesh import local_device

Rows = list[dict[str, list[int]]]


class Settings(NamedTuple):
    micro_batch: int
    form: str = "padded"
    """Or `padding-free`, or `packed`."""
    checkpointing: bool = False

    def __str__(self) -> str:
        return f"micro-batch {self.micro_batch}, {self.form}" + ", checkpointing" * self.checkpointing


def find_best_settings(turn: Turn, config: Config, rows: Rows, bf16: bool) -> None:
    """For each form, the micro-batch doubles until that is slower. Checkpointing is for when nothing else fits."""
    turn.wait()
    model = load_model(config)
    speeds: dict[Settings, float] = {}

    def speed(settings: Settings, rows: Rows) -> float:
        times: list[float] = []
        # On a GPU a step is short, and the first with new shapes is not typical.
        batches = [rows] * (3 if torch.cuda.is_available() else 1)
        try:
            _trainer(model, config, batches, settings, bf16, *[lambda **_: times.append(now())] * 2).train()
        except (torch.OutOfMemoryError, ValueError) as error:
            print(f"  TRL does not run with {settings}: {str(error).splitlines()[0]}")
            return 0
        return sum(len(row["input_ids"]) for row in rows) / (times[-1] - times[-2])

    speed(Settings(2), rows[:2])
    for checkpointing in (False, True):
        for form, size in (("padded", 1), ("padding-free", 2), ("packed", 2)):
            previous = 0.0
            while size <= len(rows):
                settings = Settings(size, form, checkpointing)
                speeds[settings] = speed(settings, rows)
                if speeds[settings] <= previous:
                    break
                previous, size = speeds[settings], 2 * size
        if any(speeds.values()):
            break
    turn.end(speeds=speeds)


def trl_steps(
    turn: Turn, config: Config, batches: list[Rows], settings: Settings, bf16: bool, adapters: dict[str, Any]
) -> None:
    turn.wait()
    model = load_model(config, adapters)

    def next_turn(**facts: Any) -> None:
        turn.end(**facts)
        turn.wait()

    _trainer(model, config, batches, settings, bf16, None, next_turn, at_start=next_turn).train()


def load_model(config: Config, adapters: dict[str, Any] | None = None) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name, is_reward = config.model.pretrained_model_name_or_path, config.method.name == "reward"
    if is_reward:
        stock = transformers.AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32, num_labels=1)
    else:
        options = {"dtype": torch.float32}
        if config.quantization:
            keys = config.quantization.model_dump(
                include={"load_in_4bit", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant"}
            )
            options |= {
                "quantization_config": transformers.BitsAndBytesConfig(**keys),
                "device_map": str(local_device()),
            }
        stock = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
    model = stock
    if config.peft:
        lora = {"r": config.peft.dim, "lora_alpha": config.peft.alpha, "target_modules": config.peft.target_modules}
        model = peft.get_peft_model(stock, peft.LoraConfig(task_type="SEQ_CLS" if is_reward else "CAUSAL_LM", **lora))
    for key, values in (adapters or {}).items():
        attrgetter(key)(stock).data.copy_(torch.from_numpy(values))
    return model


def shared_arguments(config: Config, bf16: bool) -> dict[str, Any]:
    """Those that make any of TRL's trainers take meshtune's steps, and do nothing else."""
    return {
        "output_dir": tempfile.gettempdir(),
        "max_length": None,
        "train_sampling_strategy": "sequential",
        "num_train_epochs": 1,
        "learning_rate": config.optimizer.lr,
        "lr_scheduler_type": "constant",
        "max_grad_norm": config.clip_grad_norm.max_norm,
        "bf16": bf16,
        "use_cpu": not torch.cuda.is_available(),
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


def _trainer(
    model: Any,
    config: Config,
    batches: list[Rows],
    settings: Settings,
    bf16: bool,
    before_step: Callable[..., None] | None,
    after_step: Callable[..., None],
    at_start: Callable[[], None] | None = None,
) -> SFTTrainer:
    class Hooks(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            at_start and at_start()

        def on_step_begin(self, *_: Any, **__: Any) -> None:
            before_step and before_step()

        def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
            if "loss" in logs:
                after_step(loss=logs["loss"], grad_norm=logs["grad_norm"])

    is_packed, micro_batches = settings.form == "packed", len(batches[0]) // settings.micro_batch
    rows = [row for batch in batches for row in (_packs(batch, micro_batches) if is_packed else batch)]
    arguments = SFTConfig(
        per_device_train_batch_size=1 if is_packed else settings.micro_batch,
        gradient_accumulation_steps=micro_batches,
        gradient_checkpointing=settings.checkpointing,
        padding_free=settings.form != "padded",
        dataset_kwargs={"skip_prepare_dataset": True},
        **shared_arguments(config, bf16),
    )
    trainer = SFTTrainer(model, arguments, train_dataset=datasets.Dataset.from_list(rows), callbacks=[Hooks()])
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _packs(rows: Rows, count: int) -> Rows:
    """TRL's packed rows, of even length. Its own packer would move samples to other steps, and so change the loss."""
    packs: Rows = [{"input_ids": [], "labels": [], "seq_lengths": []} for _ in range(count)]
    for row in sorted(rows, key=lambda row: -len(row["input_ids"])):
        pack = min(packs, key=lambda pack: len(pack["input_ids"]))
        for key, values in (row | {"seq_lengths": [len(row["input_ids"])]}).items():
            pack[key] += values
    return packs
