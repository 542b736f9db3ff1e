"""python -m benchmarks.census: run the cells that have no result yet, and count the outcomes."""

import argparse
import math
import shutil
import sys
import time
from pathlib import Path

from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from benchmarks.census.cells import IMAGE_LAYOUTS, LAYOUTS, Outcome, run_cells, stored_cell
from benchmarks.census.table import summary, write_page

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
IMAGE_TYPES = sorted(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
PAGE = Path(__file__).parents[2] / "docs" / "models.md"
IMAGE_PAGE = PAGE.with_name("images.md")
_TYPES_AT_ONCE = 8


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.census", description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/census"), help="for the models, results and logs")
    parser.add_argument("--images", action="store_true", help="the image-text-to-text types, on rows with images")
    parser.add_argument("--types", nargs="+", metavar="TYPE")
    parser.add_argument("--layouts", nargs="+", choices=list(LAYOUTS))
    parser.add_argument(
        "--forget",
        nargs="+",
        choices=["all", *(outcome.name.lower() for outcome in Outcome)],
        default=[],
        help="first drop these results of the chosen types and layouts",
    )
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no more cells after this long")
    parser.add_argument("--write", action="store_true", help="put all stored results in docs/models.md or images.md")
    options = parser.parse_args()
    folder, deadline = options.folder.resolve(), time.monotonic() + options.seconds
    types, layouts, page = MODEL_TYPES, tuple(LAYOUTS), PAGE
    if options.images:  # Some types are in both lists, so each has its own folder.
        types, layouts, page, folder = IMAGE_TYPES, IMAGE_LAYOUTS, IMAGE_PAGE, folder / "with-images"
    options.types, options.layouts = options.types or types, options.layouts or layouts
    for unknown in [*sorted({*options.types} - {*types}), *sorted({*options.layouts} - {*layouts})]:
        parser.error(f"this census has no '{unknown}'")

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
            for model_type, cell in zip(batch, run_cells(folder, batch, layout, options.images), strict=True):
                print(f"{model_type:<26}{layout:<7}{cell.outcome:<15}{cell.reason[:200]}", flush=True)

    stored = {name: {layout: stored_cell(folder, name, layout) for layout in layouts} for name in types}
    rows = {name: {layout: cell for layout, cell in row.items() if cell} for name, row in stored.items()}
    print(summary(rows, layouts))
    if options.write:
        write_page(page, rows, layouts)
    return int(any(cell.outcome is Outcome.FAULT for row in rows.values() for cell in row.values()))


if __name__ == "__main__":
    sys.exit(main())
