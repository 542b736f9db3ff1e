"""The `meshtune` command. Heavy imports wait until the config has been found good."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from meshtune.components.config.loader import load_config, to_yaml
from meshtune.components.config.schema import Config
from meshtune.components.launch import process

# Without allow_abbrev=False, an override could be taken for the start of an option's name.
_TAKES_OVERRIDES: dict[str, Any] = {
    "allow_abbrev": False,
    "epilog": "Any config key can be set after the options, as a.b=value, --a.b=value or --a.b value.",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    arguments, overrides = _parser().parse_known_args(words)
    with process.reporting_errors():
        config = _load(arguments, overrides)
        if arguments.command == "config":
            sys.stdout.write(to_yaml(config))
            return 0
        if arguments.command == "data":
            from meshtune.recipes.data import show_data

            show_data(config, arguments.dump)
            return 0

        should_launch = arguments.nproc_per_node > 1 and not process.under_launcher()
        config.distributed.resolve_dp_size(arguments.nproc_per_node if should_launch else process.world_size())
        if should_launch:
            from meshtune.components.launch.torchrun import launch

            return launch(arguments.nproc_per_node, words)

        from meshtune.recipes.train import FinetuneRecipe

        recipe = FinetuneRecipe(config)
        recipe.setup()
        recipe.run_train_validation_loop()
    return 0


@contextmanager
def command_line() -> Iterator[Config]:
    """For a training script: the config that its arguments name. Errors inside the block end it as `meshtune` does."""
    parser = argparse.ArgumentParser(description="Fine-tune a model.", **_TAKES_OVERRIDES)
    _add_config_options(parser, trains=True)
    arguments, overrides = parser.parse_known_args()
    with process.reporting_errors():
        config = _load(arguments, overrides)
        config.distributed.resolve_dp_size(process.world_size())
        yield config


def _load(arguments: argparse.Namespace, overrides: list[str]) -> Config:
    return load_config(arguments.config, [*overrides, "overwrite=true"] if arguments.overwrite else overrides)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="meshtune", description="Fine-tune a language model from one YAML file.")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, **_TAKES_OVERRIDES)
        _add_config_options(command, trains=name == "train")
        return command

    train = add("train", "Fine-tune a model.")
    train.add_argument("--nproc-per-node", "--nproc_per_node", type=_count, default=1, metavar="N", help="local ranks")
    data = add("data", "Show the tokens and labels that would be trained.")
    data.add_argument("--dump", type=Path, metavar="FILE", help="write each sample's input_ids and labels as JSONL")
    add("config", "Check a config, and print it with every default filled in.")
    return parser


def _add_config_options(parser: argparse.ArgumentParser, trains: bool) -> None:
    parser.add_argument("--config", "-c", required=True, help="a YAML file, or the name of a shipped config")
    parser.set_defaults(overwrite=False)
    if trains:
        parser.add_argument("--overwrite", action="store_true", help="replace an earlier run in output_dir")


def _count(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"should be a whole number from 1, but got '{text}'")
    return int(text)
