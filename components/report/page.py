"""Putting the page together, and writing it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from meshtune.components.data.overview import shortened
from meshtune.components.errors import UserError
from meshtune.components.report import chart, summary
from meshtune.components.report.run import Run, Series
from meshtune.components.run import atomic
from meshtune.components.run.folder import REPORT_HEADER, is_report
from meshtune.components.run.metrics import ACCURACY, LENGTH, MARGIN, method_metrics

_LOSSES = {"loss": "Loss", "val_loss": "Validation loss"}
_OF_METHODS = {
    "reward": "Reward",
    LENGTH: "Reply length, tokens",
    "entropy": "Entropy",
    "kl": "KL divergence",
    "completions/clipped_ratio": "Share of replies that are cut off",
    ACCURACY: "Pair accuracy",
    MARGIN: "Reward margin",
    "rewards/chosen": "Chosen reward",
    "rewards/rejected": "Rejected reward",
    "logps/chosen": "Chosen log-probability",
    "logps/rejected": "Rejected log-probability",
}
"""Any other metric of a method comes after these, under its key."""
_OF_THE_ENGINE = {
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "tokens_per_second": "Tokens per second",
    "peak_memory_gib": "Peak memory, GiB",
    "peak_reserved_gib": "Peak reserved memory, GiB",
    "tflops": "TFLOP/s",
    "mfu": "Model FLOPs utilisation",
    "balance_loss": "Router balance loss",
    "max_expert_load": "Largest expert load",
}
_FROM_ZERO = (ACCURACY, "lr", "tokens_per_second", "peak_memory_gib", "peak_reserved_gib", "tflops", "mfu")


def write_report(runs: Sequence[Run], path: Path) -> None:
    """Raises `OSError` if it cannot."""
    if path.exists() and not is_report(path):
        raise UserError(f"{path} exists and is not a meshtune report, so it stays as it is.")
    # A file's name need not be valid Unicode.
    page = render(runs).encode(errors="backslashreplace").decode()
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        atomic.write_text(path, page)
    finally:
        atomic.staging_path(path).unlink(missing_ok=True)


def render(runs: Sequence[Run]) -> str:
    templates = Environment(
        loader=PackageLoader(__package__, "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"shortened": shortened, "number": chart.number}
    names = summary.names(runs)
    return REPORT_HEADER + templates.get_template("page.html").render(
        runs=runs,
        names=names,
        states=[summary.state(run) for run in runs],
        figures=summary.side_by_side([summary.figures(run) for run in runs]),
        setup=summary.side_by_side([summary.setup(run) for run in runs]),
        agreement=summary.side_by_side([{}, *(summary.agreement(run, runs[0]) for run in runs[1:])]),
        methods_differ=len({run.method for run in runs}) > 1,
        differing=summary.differing_keys(runs),
        charts=list(_charts(runs, names[0])),
        view_box=f"0 0 {chart.WIDTH} {chart.HEIGHT}",
    )


def _charts(runs: Sequence[Run], first_name: str) -> Iterator[chart.Chart]:
    last_step = max(1, *(run.last_step for run in runs))
    own = method_metrics(key for run in runs for key in run.metrics)
    # A method's validation values go into the chart of the metric that they measure.
    paired = {key: f"val_{key}" for key in own if f"val_{key}" in own}
    titles = _LOSSES | _OF_METHODS | {key: _OF_METHODS.get(key, key) for key in own} | _OF_THE_ENGINE

    def by_run(key: str | None) -> dict[int, Series]:
        return {index: run.metrics[key] for index, run in enumerate(runs) if key in run.metrics}

    for key, title in titles.items():
        if by_run(key) and (key in paired or key not in paired.values()):
            yield chart.draw(key, title, by_run(key), last_step, key in _FROM_ZERO, by_run(paired.get(key)))
        if key == "loss":
            # Curves that lie on each other hide how near they are.
            gaps = {index: gap for index, run in enumerate(runs) if index and (gap := run.difference(runs[0], key))}
            if gaps:
                title = f"Loss: relative difference from {first_name}"
                yield chart.draw("loss_difference", title, gaps, last_step, from_zero=True)
