"""The `meshtune` command. Heavy imports wait until the config has been found good."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from meshtune.components.config.loader import load_config, to_yaml
from meshtune.components.config.schema import Config
from meshtune.components.errors import RunError, UserError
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
        if arguments.command == "export":
            arguments = _parser().parse_args(words)  # It takes no overrides.
            from meshtune.recipes.export import export_checkpoint

            export_checkpoint(
                arguments.checkpoint,
                arguments.output,
                arguments.merge,
                arguments.dtype,
                arguments.base_model,
                arguments.trust_remote_code,
            )
            return 0

        config = _load(arguments, overrides)
        if arguments.command == "config":
            sys.stdout.write(to_yaml(config))
            return 0
        if arguments.command == "data":
            from meshtune.recipes.data import show_data

            show_data(config, arguments.dump)
            return 0

        should_launch = arguments.nproc_per_node > 1 and not process.under_launcher()
        if not should_launch and arguments.nproc_per_node not in (1, process.local_world_size()):
            raise UserError(
                "--nproc-per-node: RANK and WORLD_SIZE are set, so this process is a rank already. "
                "Unset them, or start several nodes with torchrun."
            )
        config.distributed.resolve_dp_size(arguments.nproc_per_node if should_launch else process.world_size())
        if should_launch:
            from meshtune.components.launch.torchrun import launch

            return launch(arguments.nproc_per_node, words, config.dist_env.timeout_minutes)

        if arguments.command == "verify":
            from meshtune.recipes.verify import verify

            if not verify(config, arguments.steps, arguments.layers, arguments.tolerance):
                raise RunError("The layout differs from the reference.")
            return 0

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
    verify = add("verify", "Check that a config trains as plain transformers does on one device. Exits 0 or 1.")
    for command in (train, verify):
        spellings = "--nproc-per-node", "--nproc_per_node"
        command.add_argument(*spellings, type=_count, default=1, metavar="N", help="ranks to start on this machine")
    verify.add_argument("--steps", type=_count, default=3, metavar="N", help="steps to compare (default: 3)")
    verify.add_argument("--layers", type=_count, metavar="N", help="use the first N layers (default: all, if they fit)")
    verify.add_argument(
        "--tolerance", type=_fraction, metavar="X", help="largest relative error (default: 3e-4 in fp32)"
    )
    data = add("data", "Show the tokens and labels that would be trained.")
    data.add_argument("--dump", type=Path, metavar="FILE", help="write each sample's input_ids and labels as JSONL")
    add("config", "Check a config, and print it with every default filled in.")

    summary = "Turn a checkpoint into a Hugging Face folder."
    export = commands.add_parser("export", help=summary, description=summary)
    export.add_argument("checkpoint", type=Path, help="a checkpoints/step_N folder, or a run's folder for its newest")
    export.add_argument("--output", "-o", type=Path, required=True, help="a new folder")
    export.add_argument("--merge", action="store_true", help="fold a LoRA adapter into the base weights")
    export.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="default: the source model's")
    export.add_argument("--base-model", metavar="PATH", help="where the source model is, if it has moved")
    export.add_argument("--trust-remote-code", action="store_true", help="run Python code that comes with the model")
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


def _fraction(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"should be a number between 0 and 1, but got '{text}'")
