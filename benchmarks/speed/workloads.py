"""What the speed benchmarks train on."""

import argparse
import csv
import json
from pathlib import Path
from typing import Any

from meshtune import load_config
from meshtune.components.config.schema import Config

WORKLOADS = ("banking77", "gsm8k", "xquad", "gsm8k-lora", "gsm8k-qlora")


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("data", type=Path, help="a folder with gsm8k_train.jsonl, xquad.en.json, banking77_train.csv")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="default: all")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after those that warm up")
    return parser


def workload_config(name: str, data: Path, model: str, folder: Path, overrides: list[str]) -> Config:
    """Defaults, except for what makes the two trainers' updates the same."""
    config: dict[str, Any] = {
        "model": {"pretrained_model_name_or_path": model},
        "dataset": _dataset(name.partition("-")[0], data),
        "step_scheduler": {"global_batch_size": 16},
        "optimizer": {"lr": 2e-5, "weight_decay": 0.0},
        "lr_scheduler": {"lr_decay_style": "constant"},
    }
    if name.endswith("lora"):
        config["peft"] = {}
    if name.endswith("qlora"):
        config["quantization"] = {}
    path = folder / f"{name}.yaml"
    path.write_text(json.dumps(config))
    return load_config(path, overrides)


def _dataset(name: str, data: Path) -> dict[str, str]:
    if name == "gsm8k":
        return {"path": str(data / "gsm8k_train.jsonl"), "prompt": "{question}", "completion": "{answer}"}
    if name == "xquad":
        return {"path": str(data / "xquad.en.json"), "prompt": "{context}\n\n{question}"}
    path = data / "banking77_train.csv"
    with path.open(newline="", encoding="utf-8") as file:
        intents = ", ".join(sorted({row["category"] for row in csv.DictReader(file)}))
    system = f"Name the intent of the message. It is one of: {intents}."
    return {"path": str(path), "system": system, "prompt": "{text}", "completion": "{category}"}
