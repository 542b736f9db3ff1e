"""The commands and their options."""

import argparse
import json
import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from meshtune.components.config.validation import path_problem

# Without allow_abbrev=False, an override could be taken for the start of an option's name.
_TAKES_OVERRIDES: dict[str, Any] = {
    "allow_abbrev": False,
    "epilog": "Any config key can be set after the options, as a.b=value, --a.b=value or --a.b value.",
}


def script_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Fine-tune a model.", **_TAKES_OVERRIDES)
    _add_config_option(parser)
    _add_training_options(parser)
    return parser


def command_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="meshtune", description="Fine-tune a language model from one YAML file.")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str, takes_config: bool = True) -> argparse.ArgumentParser:
        settings = _TAKES_OVERRIDES if takes_config else {}
        command = commands.add_parser(name, help=summary, description=summary, **settings)
        if takes_config:
            _add_config_option(command)
        return command

    train = add("train", "Fine-tune a model.")
    _add_training_options(train)
    _add_launch_options(train)

    verify = add("verify", "Check that a config trains as plain transformers does on one device. Exits 0 or 1.")
    _add_launch_options(verify)
    verify.add_argument("--steps", type=_count, default=3, metavar="N", help="steps to compare (default: 3)")
    verify.add_argument("--layers", type=_count, metavar="N", help="use the first N layers (default: all, if they fit)")
    verify.add_argument(
        "--tolerance", type=_fraction, metavar="X", help="largest relative error (default: 3e-4 in fp32)"
    )

    evaluate = add("evaluate", "Run a config's validation on any model, and print its metrics as JSON.")
    evaluate.add_argument(
        "model", type=_path_or_name, metavar="MODEL", help="a run, a checkpoint, final/, best/, a folder or a hub id"
    )
    _add_launch_options(evaluate)

    data = add("data", "Show the tokens and labels that would be trained.")
    data.add_argument("--dump", type=_path, metavar="FILE", help="write each sample's input_ids and labels as JSONL")

    add("config", "Check a config, and print it with every default filled in.")

    plan = add("plan", "Estimate a run's memory and rank its layouts, without loading weights.")
    plan.add_argument("--world-size", "--world_size", type=_count, metavar="N", help="default: what the config implies")
    plan.add_argument("--memory", type=_gibibytes, metavar="GIB", help="per rank (default: this machine's)")
    plan.add_argument(
        "--device", choices=["cpu", "cuda"], help="default: cuda if one is visible, or `slurm` asks for it"
    )

    slurm = add("slurm", "Submit a run as the Slurm job that the config's `slurm` section describes.")
    slurm.add_argument("--dry-run", "--print", action="store_true", help="print the script, and submit nothing")
    _add_multirun_option(slurm)

    _add_export_options(add("export", "Write a run's model for transformers or llama.cpp.", takes_config=False))
    _add_generate_options(add("generate", "Get answers from a run's model. With no option, chat.", takes_config=False))

    score = add("score", "Score each chat or pair of a file with a run's reward model.", takes_config=False)
    _add_run_argument(score)
    score.add_argument("file", type=_path_or_name, metavar="FILE", help="in any format that training reads")
    score.add_argument("--output", "-o", type=_path, metavar="FILE", help="a new JSONL file for the scores")
    _add_base_model_options(score)

    cache = add("cache", "Show how much the cache of prepared data holds.", takes_config=False)
    cache.add_argument("--clear", action="store_true", help="remove all that no run is using")

    report = add("report", "Overlay runs in one page, and list the config keys that differ.", takes_config=False)
    report.add_argument("runs", type=_path, nargs="+", metavar="RUN", help="a run's output_dir")
    report.add_argument("--output", "-o", type=_path, metavar="FILE", help="the HTML file to write")
    return parser


def _add_config_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", "-c", required=True, help="a YAML file, or the name of a shipped config")
    parser.set_defaults(overwrite=False, multirun=False)


def _add_training_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier run in output_dir")
    _add_multirun_option(parser)


def _add_multirun_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--multirun", "-m", action="store_true", help="one run per value of overrides like a.b=1,2")


def _add_launch_options(parser: argparse.ArgumentParser) -> None:
    def add(name: str, **settings: Any) -> None:
        parser.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"]), **settings)

    add("nproc-per-node", type=_count, default=1, metavar="N", help="ranks to start on this machine")
    add("nnodes", type=_count, default=1, metavar="N", help="machines, each of which runs this command")
    add("node-rank", type=int, metavar="I", help="this machine's number, from 0")
    add("master-addr", metavar="HOST", help="the address of machine 0")
    add("master-port", type=_port, default=29500, metavar="PORT", help="a free port there (default: 29500)")


def _add_run_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run", type=_path, metavar="RUN", help="a run's output_dir, or its final/, best/ or checkpoints/step_N"
    )


def _add_export_options(parser: argparse.ArgumentParser) -> None:
    _add_run_argument(parser)
    parser.add_argument("--output", "-o", type=_path, metavar="DIR", help="a new folder")
    parser.add_argument("--format", choices=["hf", "gguf"], default="hf", help="gguf is for llama.cpp and Ollama")
    parser.add_argument("--merge", action="store_true", help="fold a LoRA adapter into the base weights")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], help="default: the source model's, or float16 for gguf"
    )
    parser.add_argument("--quantize", metavar="TYPE", help="for gguf: a type of llama.cpp's, such as q8_0 or q4_k_m")
    parser.add_argument(
        "--llama-cpp",
        type=_path,
        default=os.environ.get("LLAMA_CPP_DIR") or None,
        metavar="DIR",
        help="a clone of llama.cpp, for its converter (default: LLAMA_CPP_DIR, or the PATH)",
    )
    parser.add_argument("--push-to-hub", metavar="REPO", help="upload to this private Hugging Face repository")
    parser.add_argument("--public", action="store_true", help="make it a public one")
    _add_base_model_options(parser)


def _add_generate_options(parser: argparse.ArgumentParser) -> None:
    _add_run_argument(parser)
    task = parser.add_mutually_exclusive_group()
    task.add_argument("--prompt", "-p", metavar="TEXT", help="answer this")
    task.add_argument(
        "--prompts", type=_path, metavar="FILE", help="answer each line of a text, or each row of a table"
    )
    task.add_argument(
        "--evaluate",
        nargs="?",
        const="",
        type=_path_or_name,
        metavar="FILE",
        help="exact match of the tuned and the base model on FILE (default: the run's validation data)",
    )
    parser.add_argument(
        "--image", action="append", default=[], metavar="FILE", help="goes with --prompt, or a chat's first message"
    )
    parser.add_argument("--limit", type=_count, metavar="N", help="evaluate N evenly spread rows")
    parser.add_argument("--output", "-o", type=_path, metavar="FILE", help="a new JSONL file for the answers")
    parser.add_argument("--system", metavar="TEXT", help="default: the run's system prompt")
    parser.add_argument("--tools", type=_path, metavar="FILE", help="a JSON list of the tools that the model may call")
    parser.add_argument(
        "--chat-template-kwargs", type=_json_object, metavar="JSON", help="the template's options, over the run's"
    )
    parser.add_argument("--max-new-tokens", type=_count, metavar="N", help="default: 256")
    parser.add_argument("--temperature", type=_not_negative, default=0, metavar="X", help="sample (default: greedy)")
    _add_base_model_options(parser)


def _add_base_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--base-model", type=_path_or_name, metavar="PATH", help="where the source model is, if it has moved"
    )
    parser.add_argument("--trust-remote-code", action="store_true", help="run Python code that comes with the model")


def _path(text: str) -> Path:
    """A shell leaves the `~` in `--output=~/x` alone."""
    return Path(_path_or_name(text)).expanduser()


def _path_or_name(text: str) -> str:
    if problem := path_problem(text):
        raise argparse.ArgumentTypeError(problem)
    return text


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"""should be a JSON object like {{"enable_thinking": false}}, but got '{text}'""")


def _number(kind: type, meaning: str, accepts: Callable[[float], bool]) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        with suppress(ValueError):
            if accepts(value := kind(text)):
                return value
        raise argparse.ArgumentTypeError(f"should be {meaning}, but got '{text}'")

    return read


_count = _number(int, "a whole number from 1 to 999999999", lambda value: 1 <= value < 10**9)
_port = _number(int, "a port from 1 to 65535", lambda value: 1 <= value <= 65535)
_fraction = _number(float, "a number between 0 and 1", lambda value: 0 < value < 1)
_not_negative = _number(float, "a number from 0", lambda value: 0 <= value < math.inf)


def _gibibytes(text: str) -> float:
    if (match := re.fullmatch(r"(\d*\.?\d+) *(g|gb|gib)?", text, re.IGNORECASE)) and float(match[1]):
        return float(match[1])
    raise argparse.ArgumentTypeError(f"should be a number of GiB, such as 80, but got '{text}'")
