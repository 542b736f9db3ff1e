"""What each command calls. Heavy imports wait until the config has been found good."""

import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

from meshtune.arguments import command_parser, script_parser
from meshtune.components.config.blame import blaming_model_settings
from meshtune.components.config.loader import load_config, to_yaml
from meshtune.components.config.schema import Config
from meshtune.components.errors import RunError, UserError, explaining_os_errors
from meshtune.components.launch import process
from meshtune.components.launch.out_of_memory import explaining_out_of_memory


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    arguments, overrides = command_parser().parse_known_args(words)
    with process.reporting_errors(), explaining_os_errors():
        if "config" not in arguments:
            _use_results(command_parser().parse_args(words))  # These take no overrides.
        elif arguments.command == "slurm":
            _submit(arguments, overrides)
        elif arguments.multirun:
            ranks = f"--nproc-per-node={arguments.nproc_per_node}"
            _sweep(arguments, overrides, [sys.executable, "-m", "meshtune", "train", ranks])
        elif arguments.command in ("train", "verify"):
            should_launch = arguments.nproc_per_node * arguments.nnodes > 1 and not process.under_launcher()
            with process.silenced() if should_launch else nullcontext():  # Rank 0 will say the same.
                config = _load(arguments, overrides)
            _check_ranks(arguments, config, should_launch)
            if should_launch:
                from meshtune.components.launch.torchrun import Nodes, launch

                nodes = Nodes(arguments.nnodes, arguments.node_rank, arguments.master_addr, arguments.master_port)
                return launch(arguments.nproc_per_node, nodes, words, config)
            with blaming_model_settings(config.model), explaining_out_of_memory(config):
                _run_as_rank(arguments, config)
        else:
            config = _load(arguments, overrides)
            with blaming_model_settings(config.model):
                _inspect(arguments, config)
    return 0


@contextmanager
def command_line() -> Iterator[Config]:
    """For a training script: the config that its arguments name. Errors inside the block end it as `meshtune` does.

    With `--multirun`, the script is started again for each run, and this process exits without entering the block.
    """
    arguments, overrides = script_parser().parse_known_args()
    with process.reporting_errors(), explaining_os_errors():
        if arguments.multirun:
            interpreter_and_script = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
            _sweep(arguments, overrides, [sys.executable, *interpreter_and_script])
            sys.exit(0)
        config = _load(arguments, overrides)
        config.distributed.resolve_dp_size(process.world_size())
        with blaming_model_settings(config.model), explaining_out_of_memory(config):
            yield config


def _load(arguments: Namespace, overrides: list[str]) -> Config:
    return load_config(arguments.config, [*overrides, "overwrite=true"] if arguments.overwrite else overrides)


def _check_ranks(arguments: Namespace, config: Config, should_launch: bool) -> None:
    """Whether this process starts ranks or is one, the axes have to fit their number."""
    ranks, nodes = arguments.nproc_per_node, arguments.nnodes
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


def _run_as_rank(arguments: Namespace, config: Config) -> None:
    if arguments.command == "verify":
        from meshtune.recipes.verify import verify

        if not verify(config, arguments.steps, arguments.layers, arguments.tolerance):
            raise RunError("The layout differs from the reference.")
    else:
        from meshtune.recipes.train import FinetuneRecipe

        recipe = FinetuneRecipe(config)
        recipe.setup()
        recipe.run_train_validation_loop()


def _sweep(arguments: Namespace, overrides: list[str], command: list[str]) -> None:
    from meshtune.recipes.sweep import runs_of, sweep

    if process.under_launcher() or getattr(arguments, "nnodes", 1) > 1:
        raise UserError(
            "--multirun starts each run's ranks itself, on one machine. Use `meshtune train --multirun "
            "--nproc-per-node N` without torchrun and --nnodes, or `meshtune slurm --multirun`."
        )
    options = [f"--config={arguments.config}", *(["--overwrite"] if arguments.overwrite else [])]
    sweep(runs_of(overrides, partial(_load, arguments)), [*command, *options])


def _submit(arguments: Namespace, overrides: list[str]) -> None:
    from meshtune.recipes.slurm import submit
    from meshtune.recipes.sweep import runs_of

    if arguments.multirun:
        configs = [run.config for run in runs_of(overrides, partial(_load, arguments)) if run.config]
    else:
        configs = [_load(arguments, overrides)]
    submit(configs, arguments.dry_run)


def _inspect(arguments: Namespace, config: Config) -> None:
    if arguments.command == "config":
        sys.stdout.write(to_yaml(config))
    elif arguments.command == "data":
        from meshtune.recipes.data import show_data

        show_data(config, arguments.dump)
    else:
        from meshtune.recipes.plan import show_plan

        show_plan(config, arguments.world_size, arguments.memory, arguments.device)


def _use_results(arguments: Namespace) -> None:
    if arguments.command == "export":
        from meshtune.recipes.export import export_checkpoint

        export_checkpoint(
            arguments.checkpoint,
            arguments.output,
            arguments.merge,
            arguments.dtype,
            arguments.base_model,
            arguments.trust_remote_code,
        )
    elif arguments.command == "report":
        from meshtune.recipes.report import compare_runs

        compare_runs(arguments.runs, arguments.output)
    else:
        _generate(arguments)


def _generate(arguments: Namespace) -> None:
    evaluates = arguments.evaluate is not None
    if arguments.limit and not evaluates:
        raise UserError("--limit needs --evaluate.")
    if arguments.output and not (evaluates or arguments.prompts):
        raise UserError("--output needs --prompts or --evaluate.")
    from meshtune.recipes.generate import Options, TrainedRun

    run = TrainedRun(arguments.run, Options(*(getattr(arguments, name) for name in Options._fields)))
    if evaluates:
        run.evaluate(arguments.evaluate, arguments.limit, arguments.output)
    elif arguments.prompts:
        run.answer_file(arguments.prompts, arguments.output)
    elif arguments.prompt is not None:
        run.answer(arguments.prompt)
    else:
        run.chat()
