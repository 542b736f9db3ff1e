"""What each command calls. Heavy imports wait until the config has been found good."""

import json
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

from meshtune.arguments import command_parser, script_parser
from meshtune.components.config.importing import importing_from_working_directory
from meshtune.components.config.loader import load_for_ranks, to_yaml
from meshtune.components.config.schema import Config
from meshtune.components.config.targets import blaming_model_settings, with_the_weight_decay
from meshtune.components.errors import RunError, UserError, explaining_os_errors
from meshtune.components.launch import process
from meshtune.components.launch.out_of_memory import explaining_out_of_memory
from meshtune.recipes import slurm, sweep

Command = Callable[[Namespace], int | None]


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    arguments, overrides = command_parser().parse_known_args(words)
    arguments.words, arguments.overrides = words, overrides
    if "config" not in arguments:
        command_parser().parse_args(words)  # These take no overrides.
    with process.reporting_errors(), explaining_os_errors(), importing_from_working_directory():
        return _COMMANDS[arguments.command](arguments) or 0


@contextmanager
def command_line(checks_paths: bool = False) -> Iterator[Config]:
    """For a training script: the config that its arguments name. Errors inside the block end it as `meshtune` does.

    With `--multirun`, the script is started again for each run, and this process exits without entering the block.
    `checks_paths` reports a missing model or data file at once. It is for a script that does not make those itself.
    """
    arguments, overrides = script_parser().parse_known_args()
    arguments.overrides = overrides
    with process.reporting_errors(), explaining_os_errors(), importing_from_working_directory():
        if arguments.multirun:
            interpreter_and_script = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
            _sweep(arguments, [sys.executable, *interpreter_and_script])
            sys.exit(0)
        config = _load(arguments, arguments.overrides, checks_paths)
        config.distributed.resolve_dp_size(process.world_size())
        with blaming_model_settings(config.model), explaining_out_of_memory(config):
            yield config


def _load(arguments: Namespace, overrides: list[str], checks_paths: bool = False) -> Config:
    ranks = getattr(arguments, "nproc_per_node", 0) * getattr(arguments, "nnodes", 1)
    ranks = ranks if ranks > 1 else getattr(arguments, "world_size", None)
    overrides = [*overrides, "overwrite=true"] if arguments.overwrite else overrides
    return load_for_ranks(
        arguments.config, overrides, ranks, partial(_check_paths, arguments) if checks_paths else None
    )


def _check_paths(arguments: Namespace, config: Config) -> None:
    from meshtune.recipes.paths import check_paths

    check_paths(config, needs_model="model" not in arguments)  # `evaluate` is given another.


def _with_config(work: Callable[[Config, Namespace], None], arguments: Namespace) -> None:
    config = _load(arguments, arguments.overrides, checks_paths=True)
    with blaming_model_settings(config.model):
        work(config, arguments)


def _on_ranks(work: Callable[[Config, Namespace], None], arguments: Namespace) -> int | None:
    """Start the ranks, each of which comes here again, or be one."""
    ranks, nodes = arguments.nproc_per_node, arguments.nnodes
    if arguments.multirun:
        _sweep(arguments, [sys.executable, "-m", "meshtune", "train", f"--nproc-per-node={ranks}"])
        return None
    should_launch = ranks * nodes > 1 and not process.under_launcher()
    with process.silenced() if should_launch else nullcontext():  # Rank 0 will say the same.
        config = _load(arguments, arguments.overrides, checks_paths=True)
    if nodes > 1 and (arguments.node_rank not in range(nodes) or not arguments.master_addr):
        raise UserError(f"--nnodes {nodes} needs --master-addr, and a --node-rank from 0 to {nodes - 1}.")
    if nodes == 1 and arguments.node_rank:
        raise UserError("--node-rank needs --nnodes.")
    if not should_launch and ranks not in (1, process.local_world_size()):
        raise UserError(
            "--nproc-per-node: RANK and WORLD_SIZE are set, so this process is a rank already. "
            "Unset them, or start several nodes with torchrun."
        )
    config.distributed.resolve_dp_size(ranks * nodes if should_launch else process.world_size())
    if should_launch:
        from meshtune.components.launch.torchrun import Nodes, launch

        meeting = Nodes(nodes, arguments.node_rank, arguments.master_addr, arguments.master_port)
        return launch(ranks, meeting, arguments.words, config)
    with blaming_model_settings(config.model), explaining_out_of_memory(config):
        work(config, arguments)
    return None


def _train(config: Config, _arguments: Namespace) -> None:
    from meshtune.recipes.train import FinetuneRecipe

    recipe = FinetuneRecipe(config)
    recipe.setup()
    recipe.run_train_validation_loop()


def _verify(config: Config, arguments: Namespace) -> None:
    from meshtune.recipes.verify import verify

    if not verify(config, arguments.steps, arguments.layers, arguments.tolerance):
        raise RunError("The layout differs from the reference.")


def _evaluate(config: Config, arguments: Namespace) -> None:
    from meshtune.recipes.evaluate import evaluate

    metrics = evaluate(arguments.model, config)
    if process.rank() == 0:
        print(json.dumps(metrics), flush=True)


def _sweep(arguments: Namespace, command: list[str]) -> None:
    if process.under_launcher() or getattr(arguments, "nnodes", 1) > 1:
        raise UserError(
            "--multirun starts each run's ranks itself, on one machine. Use `meshtune train --multirun "
            "--nproc-per-node N` without torchrun and --nnodes, or `meshtune slurm --multirun`."
        )
    options = [f"--config={arguments.config}", *(["--overwrite"] if arguments.overwrite else [])]
    sweep.sweep(sweep.runs_of(arguments.overrides, partial(_load, arguments)), [*command, *options])


def _submit(arguments: Namespace) -> None:
    if arguments.multirun:
        configs = [run.config for run in sweep.runs_of(arguments.overrides, partial(_load, arguments)) if run.config]
    else:
        configs = [_load(arguments, arguments.overrides)]
    slurm.submit(configs, arguments.dry_run)


def _data(config: Config, arguments: Namespace) -> None:
    from meshtune.recipes.data import show_data

    show_data(config, arguments.dump)


def _plan(config: Config, arguments: Namespace) -> None:
    from meshtune.recipes.plan import show_plan

    show_plan(config, arguments.world_size, arguments.memory, arguments.device)


def _export(arguments: Namespace) -> None:
    if not (arguments.output or arguments.push_to_hub):
        raise UserError("Name a new folder with --output, a repository with --push-to-hub, or both.")
    if arguments.quantize and arguments.format != "gguf":
        raise UserError("--quantize needs --format gguf.")
    if arguments.public and not arguments.push_to_hub:
        raise UserError("--public needs --push-to-hub.")
    from meshtune.recipes.export import Options, export_model

    export_model(arguments.run, arguments.output, Options(*(getattr(arguments, name) for name in Options._fields)))


def _report(arguments: Namespace) -> None:
    from meshtune.recipes.report import compare_runs

    compare_runs(arguments.runs, arguments.output)


def _cache(arguments: Namespace) -> None:
    from meshtune.recipes.cache import show_cache

    show_cache(arguments.clear)


def _generate(arguments: Namespace) -> None:
    evaluates = arguments.evaluate is not None
    if arguments.limit and not evaluates:
        raise UserError("--limit needs --evaluate.")
    if arguments.output and not (evaluates or arguments.prompts):
        raise UserError("--output needs --prompts or --evaluate.")
    if arguments.image and (evaluates or arguments.prompts):
        raise UserError("--image goes with --prompt or a chat. The rows of a file name their own images.")
    from meshtune.recipes.generate import Options, trained_run

    with trained_run(arguments.run, Options(*(getattr(arguments, name) for name in Options._fields))) as run:
        if evaluates:
            run.evaluate(arguments.evaluate, arguments.limit, arguments.output)
        elif arguments.prompts:
            run.answer_file(arguments.prompts, arguments.output)
        elif arguments.prompt is not None:
            run.answer(arguments.prompt, arguments.image)
        else:
            run.chat(arguments.image)


def _score(arguments: Namespace) -> None:
    from meshtune.recipes.score import score_file

    score_file(arguments.run, arguments.file, arguments.output, arguments.base_model, arguments.trust_remote_code)


_COMMANDS: dict[str, Command] = {
    "train": partial(_on_ranks, _train),
    "verify": partial(_on_ranks, _verify),
    "evaluate": partial(_on_ranks, _evaluate),
    "slurm": _submit,
    "generate": _generate,
    "score": _score,
    "config": lambda arguments: print(to_yaml(with_the_weight_decay(_load(arguments, arguments.overrides))), end=""),
    "data": partial(_with_config, _data),
    "plan": partial(_with_config, _plan),
    "export": _export,
    "report": _report,
    "cache": _cache,
}
