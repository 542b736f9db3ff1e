"""`--multirun`: one run per combination of values, each in a process and a folder of its own, and then a table."""

import logging
import math
import shlex
import signal
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from rich.table import Table

from meshtune.components.config.schema import Config
from meshtune.components.errors import RunError, Stopped, UserError, explaining_os_errors
from meshtune.components.launch.out_of_memory import after_sigkill
from meshtune.components.launch.process import StopRequest
from meshtune.components.launch.sweep_syntax import Point, expand
from meshtune.components.run import atomic
from meshtune.components.run.folder import RunFolder, model_facts
from meshtune.components.run.metrics import ACCURACY, headline, latest
from meshtune.recipes.printing import plain_console

logger = logging.getLogger(__name__)


@dataclass
class Run:
    point: Point
    config: Config | None
    """None if these values make no valid config."""
    status: str = "not started"


def runs_of(overrides: Sequence[str], load: Callable[[list[str]], Config]) -> list[Run]:
    """All configs are checked before the first run starts."""
    runs, refusals = [], {}
    for point in expand(overrides):
        try:
            config = load(point.overrides)
        except UserError as error:
            refusals[point.name] = error
            runs.append(Run(point, None, "failed: invalid config"))
        else:
            folder = str(Path(config.output_dir) / point.name)
            runs.append(Run(point, config.model_copy(update={"output_dir": folder})))
    if len(refusals) == len(runs):
        raise next(iter(refusals.values()))
    for name, refusal in refusals.items():
        logger.warning("%s is left out: %s", name, refusal)
    return runs


def sweep(runs: Sequence[Run], command: Sequence[str]) -> None:
    """`command` trains one run when overrides are added to it."""
    with StopRequest() as stop:
        for number, run in enumerate(runs, 1):
            if run.config is not None and not stop.signal_number:
                logger.info("\nRun %d of %d: %s", number, len(runs), run.config.output_dir)
                words = [*command, *run.point.overrides, "output_dir=" + run.config.output_dir.replace("${", "\\${")]
                run.status = _train(run.config, words, stop)
    _show(runs)
    if stop.signal_number:
        logger.info("The sweep was stopped. Run the same command, without --overwrite, to go on.")
        raise Stopped(stop.signal_number)
    if failed := sum(run.status.startswith("failed") for run in runs):
        raise RunError(f"{failed} of {len(runs)} runs failed; their messages are above. The same command tries again.")


def _train(config: Config, words: list[str], stop: StopRequest) -> str:
    folder = RunFolder(config.output_dir)
    # A run with checkpoints finds out by itself that it is finished, and checks its data and model as it does.
    if not (config.checkpoint.enabled or config.overwrite) and _has_written_its_model(config, folder):
        logger.info("This run has written its model already.")
        return "finished"
    code = _exit_code(words, stop)
    if code == -signal.SIGKILL:
        logger.warning("The run was killed by SIGKILL. %s", after_sigkill(config))
    if code != 0:
        return "stopped" if stop.signal_number else f"failed: exit code {code if code > 0 else 128 - code}"
    if not config.checkpoint.enabled and model_facts(folder.final):
        with explaining_os_errors():
            atomic.write_text(folder.receipt, _receipt(config, folder))
    return "finished"


def _has_written_its_model(config: Config, folder: RunFolder) -> bool:
    if not model_facts(folder.final):
        return False
    with suppress(OSError):
        if folder.receipt.read_text(encoding="utf-8") == _receipt(config, folder):
            return True
    return folder.saved_config() == config.model_dump(mode="json")


def _receipt(config: Config, folder: RunFolder) -> str:
    """Ties the weights to the config as it was given. The saved one also has what the model and the data settled."""
    return f"{model_facts(folder.final).get('attempt')} {sha256(config.model_dump_json().encode()).hexdigest()}\n"


def _exit_code(words: list[str], stop: StopRequest) -> int:
    with subprocess.Popen(words) as child:
        # A terminal sends Ctrl-C to the child too, and a second one would end it before it has saved.
        while stop.signal_number in (0, signal.SIGINT):
            with suppress(subprocess.TimeoutExpired):
                return child.wait(0.2)
        child.send_signal(stop.signal_number)
        return child.wait()


def _show(runs: Sequence[Run]) -> None:
    results = [_last_metrics(run.config) if run.config else {} for run in runs]
    figures = [_figures(result) for result in results]
    names = list(dict.fromkeys(["loss", "val_loss", *(name for row in figures for name in row)]))
    table = Table(*runs[0].point.swept, "status", "step", *names, "", box=None, pad_edge=False)
    for run, result, row, mark in zip(runs, results, figures, _marks(runs, results), strict=True):
        cells = [f"{row[name]:.4f}" if name in row else "-" for name in names]
        table.add_row(*run.point.swept.values(), run.status, str(result.get("step", "-")), *cells, mark)
    console = plain_console(width=400)
    console.print("", table)
    folders = [run.config.output_dir for run, result in zip(runs, results, strict=True) if run.config and result]
    if len(folders) > 1:
        logger.info("To overlay their curves: meshtune report %s", shlex.join(folders))


def _figures(result: dict[str, float]) -> dict[str, float]:
    losses = {key: result[key] for key in ("loss", "val_loss") if key in result}
    return losses | (headline(result, validation=True) or headline(result, validation=False))


def _marks(runs: Sequence[Run], results: Sequence[dict[str, float]]) -> list[str]:
    """For the best finished run. Losses are comparable only within one method and its settings, such as DPO's beta."""
    methods = [run.config.method for run in runs if run.config]
    by_loss = all(method == methods[0] for method in methods)
    key, choose, mark = ("val_loss", min, "<- lowest") if by_loss else (f"val_{ACCURACY}", max, "<- most accurate")
    finished = [result for run, result in zip(runs, results, strict=True) if run.status == "finished"]
    validated = [result for result in finished if math.isfinite(result.get(key, math.nan))]
    best = choose(validated, key=lambda result: result[key], default=None)
    return [mark if result is best else "" for result in results]


def _last_metrics(config: Config) -> dict[str, float]:
    with suppress(OSError):
        return latest(RunFolder(config.output_dir).read_metrics())
    return {}
