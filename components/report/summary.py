"""What a report says in words and tables. Everything here is plain text, which the page escapes."""

import re
from collections.abc import Sequence
from datetime import timedelta

import numpy as np

from meshtune.components.report.chart import number
from meshtune.components.report.run import Run
from meshtune.components.run.best import best_of
from meshtune.components.run.metrics import headline

Rows = dict[str, list[str]]
"""For each heading, one cell per run."""
_NOT_IN_USE = ("null", "0", "0.0", "false", "{}", "[]")


def names(runs: Sequence[Run]) -> list[str]:
    """As little of the ends of their paths as tells the runs apart."""
    paths = [run.path.resolve().parts for run in runs]
    depths = range(1, max(map(len, paths)) + 1)
    depth = next(depth for depth in depths if len({path[-depth:] for path in paths}) == len(set(paths)))
    return ["/".join(path[-depth:]) for path in paths]


def side_by_side(columns: Sequence[dict[str, str]]) -> Rows:
    headings = dict.fromkeys(heading for column in columns for heading in column)
    rows = {heading: [column.get(heading, "") for column in columns] for heading in headings}
    return {heading: cells for heading, cells in rows.items() if any(cells)}


def differing_keys(runs: Sequence[Run]) -> Rows:
    """But for `output_dir`, which always differs. A key that a run lacks is as one that it has not set."""
    keys = dict.fromkeys(key for run in runs for key in run.config if key != "output_dir")
    rows = {key: [run.config.get(key, "null") for run in runs] for key in keys}
    return {key: cells for key, cells in rows.items() if len(set(cells)) > 1}


def state(run: Run) -> str:
    facts = run.facts
    steps = f"step {run.last_step:,}" + (f" of {facts.total_steps:,}" if facts.total_steps else "")
    words = {"finished": "Finished at", "stopped": "Stopped after", "failed": "Failed after"}
    return f"{words.get(facts.outcome, 'Up to')} {steps}"


def figures(run: Run) -> dict[str, str]:
    values = {key: series.values for key, series in run.metrics.items()}
    seconds = float(np.nansum(values["step_seconds"])) if "step_seconds" in values else 0
    tokens = float(values["num_tokens"].sum()) if "num_tokens" in values else 0
    last = {key: float(series[-1]) for key, series in values.items()}
    own = headline(last, validation=True) or headline(last, validation=False)
    return {
        "Last loss": number(values["loss"][-1]) if "loss" in values else "",
        "Last validation loss": number(values["val_loss"][-1]) if "val_loss" in values else "",
        **{f"Last {re.sub('^val_', 'validation ', name)}": number(value) for name, value in own.items()},
        "Best step": _best_step(run),
        "Tokens": number(tokens) if tokens else "",
        "Time in steps": _duration(seconds) if seconds else "",
        "Tokens per second": number(tokens / seconds) if tokens and seconds else "",
        "Peak memory": f"{values['peak_memory_gib'].max():.2f} GiB" if "peak_memory_gib" in values else "",
    }


def setup(run: Run) -> dict[str, str]:
    config = {key: value for key, value in run.config.items() if value != "null"}
    weights = f"LoRA of rank {config['peft.dim']}" if "peft.dim" in config else "All weights"
    count = run.facts.trained_parameters
    random_model = config.get("model.config") or config.get("model.config.model_type")
    sizes = {axis: config.get(f"distributed.{axis}_size", "1") for axis in ("pp", "dp", "cp", "tp")}
    configured_layout = " x ".join(f"{axis} {size}" for axis, size in sizes.items() if size != "1")
    return {
        "Model": f"{random_model}, from random weights"
        if random_model
        else config.get("model.pretrained_model_name_or_path", ""),
        "Method": _method(run) if config else "",
        "Trained": (f"{weights}: {count:,} parameters" if count else weights) if config else "",
        "Layout": run.facts.layout or configured_layout,
        "Sharding": config.get("distributed.strategy", ""),
        "Global batch": config.get("step_scheduler.global_batch_size", ""),
    }


def agreement(run: Run, first: Run) -> dict[str, str]:
    """How far `run` is from the first run at worst."""
    cells = {}
    for key, heading in (("loss", "Loss"), ("grad_norm", "Gradient norm"), ("val_loss", "Validation loss")):
        if gaps := run.difference(first, key):
            worst = int(gaps.values.argmax())
            gap, step = gaps.values[worst], gaps.steps[worst]
            cells[heading] = f"{_share(gap)} at step {step:,}" if gap else "identical"
            cells.setdefault("Shared steps", f"{len(gaps.steps):,}")
    return dict(sorted(cells.items(), key=lambda cell: cell[0] == "Shared steps"))


def _best_step(run: Run) -> str:
    metric = run.config.get("evaluation.best_metric", "val_loss")
    is_wanted = "evaluation.best_metric" in run.config or run.config.get("checkpoint.keep_best") == "true"
    pairs = zip(*run.metrics[metric], strict=True) if is_wanted and metric in run.metrics else ()
    best = best_of(({"step": step, metric: value} for step, value in pairs), metric)
    return f"{best.step:,}, with {metric} {number(best.value)}" if best else ""


def _method(run: Run) -> str:
    """Its name, and those of its settings that are in use."""
    settings = {key.removeprefix("method."): value for key, value in run.config.items() if key.startswith("method.")}
    used = [f"{key} {value}" for key, value in settings.items() if key != "name" and value not in _NOT_IN_USE]
    name = "Own loss" if run.method == "custom" else run.method.upper()
    return f"{name}: {', '.join(used)}" if used else name


def _share(gap: float) -> str:
    return f"{gap:,.1%}" if gap >= 0.001 else number(float(f"{gap:.2g}"))


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if not 60 <= seconds < 1e9 else str(timedelta(seconds=round(seconds)))
