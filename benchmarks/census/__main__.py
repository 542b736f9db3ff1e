"""python -m benchmarks.census: run the cells that have no result yet, and count the outcomes."""

import argparse
import math
import shutil
import sys
import time
from pathlib import Path

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.census.cells import LAYOUTS, Outcome, run_cells, stored_cell
from benchmarks.census.table import summary, write_page

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
PAGE = Path(__file__).parents[2] / "docs" / "models.md"
_TYPES_AT_ONCE = 8


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.census", description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/census"), help="for the models, results and logs")
    parser.add_argument("--types", nargs="+", choices=MODEL_TYPES, default=MODEL_TYPES, metavar="TYPE")
    parser.add_argument("--layouts", nargs="+", choices=list(LAYOUTS), default=list(LAYOUTS))
    parser.add_argument(
        "--forget",
        nargs="+",
        choices=["all", *(outcome.name.lower() for outcome in Outcome)],
        default=[],
        help="first drop these results of the chosen types and layouts",
    )
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no more cells after this long")
    parser.add_argument("--write", action="store_true", help="put all stored results in docs/models.md")
    options = parser.parse_args()
    folder, deadline = options.folder.resolve(), time.monotonic() + options.seconds

    chosen = [(model_type, layout) for model_type in options.types for layout in options.layouts]
    for model_type, layout in chosen:
        cell = stored_cell(folder, model_type, layout)
        if cell and {"all", cell.outcome.name.lower()} & set(options.forget):
            (folder / model_type / f"{layout}.json").unlink()
            if cell.outcome is Outcome.NOT_BUILDABLE:
                shutil.rmtree(folder / model_type)
    for layout in options.layouts:
        waiting = [model_type for model_type in options.types if not stored_cell(folder, model_type, layout)]
        while waiting and time.monotonic() < deadline:
            batch, waiting = waiting[:_TYPES_AT_ONCE], waiting[_TYPES_AT_ONCE:]
            for model_type, cell in zip(batch, run_cells(folder, batch, layout), strict=True):
                print(f"{model_type:<26}{layout:<7}{cell.outcome:<15}{cell.reason[:200]}", flush=True)

    stored = {name: {layout: stored_cell(folder, name, layout) for layout in LAYOUTS} for name in MODEL_TYPES}
    rows = {name: {layout: cell for layout, cell in row.items() if cell} for name, row in stored.items()}
    print(summary(rows))
    if options.write:
        write_page(PAGE, rows)
    return int(any(cell.outcome is Outcome.FAULT for row in rows.values() for cell in row.values()))


if __name__ == "__main__":
    sys.exit(main())
