"""Count the example files of TRL, axolotl or LLaMA-Factory that resolve, and check what they resolve to.

    python benchmarks/other_tools.py CHECKOUT [--verbose]

Each file is read a second time here, with PyYAML and with the defaults in the checkout's own source. That reading
shares no code with meshtune's tables. The exit code is 1 if the two disagree on any file.
"""

import argparse
import ast
import contextlib
import functools
import importlib.util
import logging
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from meshtune import UserError
from meshtune.components.config.loader import load_for_ranks
from meshtune.components.config.schema import Config

Keys = dict[str, Any]
RANKS = 8
QUANTIZED = "Weights in 8 bits, or in another format than NF4"
# A file is left out for the first of these that it has. They go by the file alone, and never by meshtune's answer.
LEFT_OUT = {
    "Video or audio": r"^ *(dataset|- path): [^#\n]*(audio|video)",
    "Another objective": (
        r"^rl: (ebft|gdpo)|^(use_(eaft|\w+ft_loss)|process_reward_model): true|^(diffusion|llmcompressor):|^# rloo"
    ),
    "Another way to update the weights": (
        r"^(use_(galore|apollo|badam|adam_mini|llama_pro)|pissa_init|relora): true|^finetuning_type: oft"
        r"|^(lisa_n_layers|mixture_of_depths): \w"
    ),
    QUANTIZED: (
        r"^(load_in_8bit|gptq|use_onebitllms): true|^ *quantization_bit: [235-8]|^kt_weight_path:|^ *loftq_config:"
        r"|^ *weight_dtype: \w*fp|^(base_model|model_name_or_path): .*(?i:awq|gptq|aqlm|nvfp4)"
    ),
}


class Reading(NamedTuple):
    method: str
    batch: int
    rate: float
    weight_decay: float
    schedule: str
    warm_up: float
    length: int | None
    duration: str
    adapter: tuple[float, float, float, object] | None
    """Rank, alpha, dropout and targets."""
    parameters: object = None
    """Those that get an adapter."""
    nf4: tuple[bool, bool] | None = None
    """Whether the scales are quantized, and whether fused experts are."""
    fp8: bool = False
    ep_size: int = 1


@functools.cache
def defaults_in(*files: Path) -> Keys:
    """The constant defaults of the dataclasses and pydantic models in these files. A later file wins."""
    found = {}
    for file in files:
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name) and node.col_offset == 4:
                value = node.value
                if isinstance(value, ast.Call):
                    value = next((word.value for word in value.keywords if word.arg == "default"), None)
                with contextlib.suppress(ValueError):
                    found[node.target.id] = ast.literal_eval(value) if value else None
    return found


def transformers_arguments() -> Path:
    spec = importlib.util.find_spec("transformers")
    assert spec and spec.origin
    return Path(spec.origin).with_name("training_args.py")


def targets(value: Any) -> object:
    if value in ("all", "all-linear", ["all-linear"]):
        return "all-linear"
    is_names = isinstance(value, str) and re.fullmatch(r"[\w, ]+", value)
    names = value.replace(" ", "").split(",") if is_names else value
    return (sorted(names) if isinstance(names, list | tuple) else names) or None


def duration(steps: int | None, epochs: float | None) -> str:
    return f"{steps} steps" if steps and steps > 0 else f"{float(epochs or 0)} epochs"


def of_trainer(keys: Keys, method: str, batch: int, length: int | None, adapter: Any) -> Reading:
    schedule = keys["lr_scheduler_type"]
    warm_up = 0 if schedule == "constant" else keys.get("warmup_steps") or keys.get("warmup_ratio") or 0
    rate, decay = float(keys["learning_rate"]), float(keys["weight_decay"])
    steps = duration(keys["max_steps"], keys["num_train_epochs"])
    style, fp8 = schedule.partition("_")[0], bool(keys.get("fp8"))
    return Reading(method, batch, rate, decay, style, warm_up, length, steps, adapter, fp8=fp8)


def read_trl(root: Path, file: Path, written: Keys) -> Reading:
    method = next((name for name in ("dpo", "kto", "reward", "grpo") if name in file.name), "sft")
    sources = (root / f"trl/trainer/{name}_config.py" for name in ("base", method, "model"))
    keys = defaults_in(transformers_arguments(), *sources) | written
    batch = keys["per_device_train_batch_size"] * keys["gradient_accumulation_steps"] * keys.get("num_processes", RANKS)
    lora = keys["lora_r"], keys["lora_alpha"], keys["lora_dropout"], targets(keys["lora_target_modules"])
    rows = batch // keys.get("num_generations", 1)
    return of_trainer(keys, method, rows, keys.get("max_length"), lora if keys["use_peft"] else None)._replace(
        parameters=targets(keys["lora_target_parameters"]),
        nf4=(keys["use_bnb_nested_quant"], False) if keys["load_in_4bit"] else None,
    )


def read_axolotl(root: Path, file: Path, written: Keys) -> Reading:
    sources = (root / f"src/axolotl/utils/schemas/{name}.py" for name in ("config", "training", "peft"))
    keys = defaults_in(*sources) | written
    shared = (keys["tensor_parallel_size"] or 1) * (keys["context_parallel_size"] or 1)
    ep_size = keys.get("expert_parallel_size", 1)
    is_stated = keys["dp_shard_size"] or ep_size > 1
    stated = is_stated and (keys["dp_shard_size"] or 1) * (keys["dp_replicate_size"] or 1) * ep_size
    ranks = stated or written.get("ray_num_workers", RANKS) // shared
    batch = (keys["batch_size"] or keys["micro_batch_size"] * keys["gradient_accumulation_steps"]) * ranks
    modules = "all" if keys["lora_target_linear"] else keys["lora_target_modules"]
    lora = keys["lora_r"], keys["lora_alpha"], keys["lora_dropout"], targets(modules)
    keys |= {"lr_scheduler_type": written.get("lr_scheduler", "cosine"), "num_train_epochs": keys["num_epochs"]}
    if not written.keys() & {"warmup_steps", "warmup_ratio"}:
        keys["warmup_ratio"] = 0.03
    method = "reward" if keys["reward_model"] else keys["rl"] or "sft"
    double = written.get("bnb_config_kwargs", {}).get("bnb_4bit_use_double_quant", True)
    return of_trainer(keys, method, batch, keys["sequence_len"], lora if keys["adapter"] else None)._replace(
        parameters=targets(keys["lora_target_parameters"]),
        nf4=(double, bool(keys["quantize_moe_experts"]))
        if keys["load_in_4bit"] and keys["adapter"] == "qlora"
        else None,
        ep_size=ep_size,
    )


def read_llama_factory(root: Path, file: Path, written: Keys) -> Reading:
    if "train_dataset" in written:
        return read_llama_factory_v1(root / "src/llamafactory/v1", file, written)
    sources = (root / f"src/llamafactory/hparams/{name}_args.py" for name in ("data", "finetuning", "model"))
    keys = defaults_in(transformers_arguments(), *sources) | written
    shared = keys.get("tensor_model_parallel_size", 1) * keys.get("pipeline_model_parallel_size", 1)
    ranks = keys.get("ray_num_workers", RANKS) // shared
    batch = keys["per_device_train_batch_size"] * keys["gradient_accumulation_steps"] * ranks
    rank = keys["lora_rank"]
    lora = rank, keys["lora_alpha"] or 2 * rank, keys["lora_dropout"], targets(keys["lora_target"])
    method = {"pt": "sft", "rm": "reward"}.get(keys["stage"], keys["stage"])
    adapter = lora if keys["finetuning_type"] == "lora" else None
    return of_trainer(keys, method, batch, keys["cutoff_len"], adapter)._replace(
        nf4=(keys["double_quantization"], False) if keys["quantization_bit"] else None,
        ep_size=keys.get("expert_model_parallel_size", 1),
    )


def read_llama_factory_v1(source: Path, file: Path, written: Keys) -> Reading:
    keys = defaults_in(source / "config/training_args.py") | written
    peft = defaults_in(source / "plugins/model_plugins/peft.py") | keys.get("peft_config", {})
    lora = peft["r"], peft["lora_alpha"], peft["lora_dropout"], targets(peft["target_modules"])
    batch = keys["global_batch_size"] or keys["micro_batch_size"] * (keys["dp_size"] or RANKS // keys["cp_size"])
    keys |= {"lr_scheduler_type": "constant", "weight_decay": (keys["optim_config"] or {}).get("wd", 0.01)}
    method = "dpo" if "dpo" in file.name else "sft"
    quantized = defaults_in(source / "plugins/model_plugins/quantization.py") | written.get("quant_config", {})
    return of_trainer(keys, method, batch, keys["cutoff_len"], lora if "peft_config" in keys else None)._replace(
        nf4=(quantized["double_quantization"], False) if "quant_config" in written else None,
        ep_size=written.get("dist_config", {}).get("ep_size", 1),
    )


def reading_of(config: Config) -> Reading:
    peft, steps, schedule = config.peft, config.step_scheduler, config.lr_scheduler
    nf4 = config.quantization
    return Reading(
        config.method.name,
        steps.global_batch_size,
        config.optimizer.lr,
        config.optimizer.weight_decay or 0,
        schedule.lr_decay_style,
        float(schedule.lr_warmup_ratio or schedule.lr_warmup_steps),
        None if config.method.name == "grpo" else config.datasets[0].max_length,
        duration(steps.max_steps, steps.num_epochs),
        peft and (peft.dim, peft.alpha, peft.dropout, targets(peft.target_modules)),
        peft and targets(peft.target_parameters),
        nf4 and (nf4.bnb_4bit_use_double_quant, nf4.experts),
        config.fp8.enabled,
        config.distributed.ep_size,
    )


def examples(root: Path, scratch: Path) -> Iterator[Path]:
    """TRL has one training file among its examples, so those that its page on the command line prints count too."""
    yield from sorted((root / "examples").rglob("*.y*ml"))
    if (page := root / "docs/source/clis.md").is_file():
        for index, text in enumerate(re.findall(r"```yaml\n(# \w+\.yaml\n.*?)```", page.read_text("utf-8"), re.DOTALL)):
            (file := scratch / f"{index}_{text.split()[1]}").write_text(text, encoding="utf-8")
            yield file


def trains(keys: Keys) -> bool:
    has_data = keys.keys() & {"dataset", "datasets", "dataset_name", "pretraining_dataset", "train_dataset"}
    return bool(has_data and keys.keys() & {"base_model", "model_name_or_path", "model"})


def resolve(file: Path, overrides: list[str]) -> Config | str:
    try:
        return load_for_ranks(file, overrides, RANKS)
    except UserError as error:
        return str(error)


def count(root: Path, scratch: Path, read: Callable[[Path, Path, Keys], Reading], is_verbose: bool) -> Counter[str]:
    counts: Counter[str] = Counter()
    for file in examples(root, scratch):
        text = file.read_text(encoding="utf-8")
        written = {key: value for key, value in yaml.safe_load(text).items() if value is not None}
        counts["Files"] += 1
        if not trains(written):
            counts["Left out: No training run"] += 1
            continue
        reason = next((reason for reason, keys in LEFT_OUT.items() if re.search(keys, text, re.MULTILINE)), None)
        config = resolve(file, [])
        counts[f"Left out: {reason}" if reason else "Counted"] += 1
        if reason and isinstance(config, Config):
            counts["Left out, and resolved all the same"] += 1
            if is_verbose:
                print(f"{file}: left out ({reason}), and resolves")
        elif reason == QUANTIZED and isinstance(config, str):
            config = resolve(file, re.findall(r"To train without it, set (\S+)\.$", config, re.MULTILINE))
            counts["Quantized, and resolved with the refusal's overrides"] += isinstance(config, Config)
        elif not reason:
            counts["Resolved" if isinstance(config, Config) else "Refused"] += 1
            if is_verbose and isinstance(config, str):
                print(f"{file}: {config}")
        if isinstance(config, Config) and reason in (None, QUANTIZED):
            theirs, ours = read(root, file, written), reading_of(config)
            counts["Compared"] += 1
            counts["Changed"] += theirs != ours
            if theirs != ours:
                print(f"{file} differs:\n  theirs {theirs}\n  ours   {ours}")
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--verbose", action="store_true", help="print each refusal")
    arguments = parser.parse_args()
    readers = {"trl": read_trl, "src/axolotl": read_axolotl, "src/llamafactory": read_llama_factory}
    read = next((read for folder, read in readers.items() if (arguments.checkout / folder).is_dir()), None)
    if read is None:
        parser.error(f"{arguments.checkout} has none of the folders {', '.join(readers)}")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        counts = count(arguments.checkout, Path(scratch), read, arguments.verbose)
    for name, number in sorted(counts.items()):
        print(f"{number:5} {name}")
    return int(counts["Changed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
