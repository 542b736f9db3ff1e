"""The census as Markdown."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
import transformers

from benchmarks.census.cells import LAYOUTS, Cell, Outcome

Rows = dict[str, dict[str, Cell]]

_MARKER = "<!-- The census writes everything below this line. -->"
_LONGEST_REASON = 150


def write_page(page: Path, rows: Rows, layouts: Sequence[str] = tuple(LAYOUTS)) -> None:
    reasons = Counter(_kind(cell) for row in rows.values() for cell in row.values() if cell.reason)
    numbers = {reason: number for number, (reason, _) in enumerate(reasons.most_common(), start=1)}

    def text(cell: Cell | None) -> str:
        if cell is None:
            return "not run"
        share = "" if cell.sharded is None else f" {cell.sharded:.0%}"
        return f"{cell.outcome}{share}" + (f" ({numbers[_kind(cell)]})" if cell.reason else "")

    types = [[f"`{name}`", *(text(row.get(layout)) for layout in layouts)] for name, row in rows.items()]
    notes = [[str(number), str(reasons[reason]), reason] for reason, number in numbers.items()]
    parts = [
        page.read_text().partition(_MARKER)[0] + _MARKER,
        f"{len(rows)} types, with transformers {transformers.__version__} and torch {torch.__version__}:",
        summary(rows, layouts),
        _table(["Type", *layouts], types),
        _table(["Note", "Cells", "Reason"], notes),
    ]
    page.write_text("\n\n".join(parts) + "\n")


def summary(rows: Rows, layouts: Sequence[str]) -> str:
    columns = [[row[layout] for row in rows.values() if layout in row] for layout in layouts]
    lines = [["**exact**", *(f"**{sum(cell.counts for cell in column)}**" for column in columns)]]
    for outcome in Outcome:
        lines.append([outcome, *(str(sum(cell.outcome is outcome for cell in column)) for column in columns)])
    if any(len(column) < len(rows) for column in columns):
        lines.append(["not run", *(str(len(rows) - len(column)) for column in columns)])
    return _table(["", *layouts], lines)


def _kind(cell: Cell) -> str:
    """A reason without the advice and the figures that would set it apart from others like it."""
    reason = re.sub(r"\. (Use|Set) .*", "", cell.reason).rstrip(".")
    reason = re.sub(r"^rows.jsonl:\d+: (there is an image. )?|\. (If the column|\d+ of the first) .*", "", reason)
    reason = re.sub(r"^\w+Processor\b", "The processor", reason)
    reason = re.sub(r"the (loss|gradient of \S+) is off by \S+", "the result differs", reason)
    reason = re.sub(r"(fails that way) \(.*", r"\1", reason)
    reason = reason if len(reason) <= _LONGEST_REASON else reason[:_LONGEST_REASON].rpartition(" ")[0] + " ..."
    return reason.replace("|", "\\|").replace("<", "&lt;")


def _table(header: list[str], lines: Iterable[list[str]]) -> str:
    return "\n".join("| " + " | ".join(line) + " |" for line in (header, ["---"] * len(header), *lines))
