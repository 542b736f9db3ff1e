"""The `meshtune` command. Heavy imports wait until the config has been found good."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from meshtune.components.config.loader import load_config, to_yaml
from meshtune.components.launch.process import reporting_errors, under_launcher, world_size

_OVERRIDES = "Any config key can be set after the options, as a.b=value, --a.b=value or --a.b value."


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    arguments, overrides = _parser().parse_known_args(words)
    with reporting_errors():
        config = load_config(arguments.config, overrides)
        if arguments.command == "config":
            sys.stdout.write(to_yaml(config))
        elif arguments.command == "data":
            from meshtune.recipes.data import show_data

            show_data(config, arguments.dump)
        elif arguments.nproc_per_node > 1 and not under_launcher():
            config.distributed.resolve_dp_size(arguments.nproc_per_node)
            from meshtune.components.launch.torchrun import launch

            return launch(arguments.nproc_per_node, words)
        else:
            config.distributed.resolve_dp_size(world_size())
            from meshtune.recipes.train import FinetuneRecipe

            recipe = FinetuneRecipe(config, overwrite=arguments.overwrite)
            recipe.setup()
            recipe.run_train_validation_loop()
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="meshtune", description="Fine-tune a language model from one YAML file.")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        # Without allow_abbrev=False, an override could be taken for the start of an option's name.
        command = commands.add_parser(name, help=summary, description=summary, epilog=_OVERRIDES, allow_abbrev=False)
        command.add_argument("--config", "-c", required=True, help="a YAML file, or the name of a shipped config")
        return command

    train = add("train", "Fine-tune a model.")
    train.add_argument("--nproc-per-node", "--nproc_per_node", type=_count, default=1, metavar="N", help="ranks to start")
    train.add_argument("--overwrite", action="store_true", help="replace an earlier run in output_dir")
    data = add("data", "Show the tokens and labels that would be trained.")
    data.add_argument("--dump", type=Path, metavar="FILE", help="write each sample's input_ids and labels as JSONL")
    add("config", "Check a config, and print it with every default filled in.")
    return parser


def _count(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"should be a whole number from 1, but got '{text}'")
    return int(text)
