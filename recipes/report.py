"""`meshtune report`: one page for one or more runs, from their folders alone."""

import logging
from collections.abc import Sequence
from pathlib import Path

from meshtune.components.checkpoint.run_folder import RunFolder
from meshtune.components.errors import UserError
from meshtune.components.report.page import write_report
from meshtune.components.report.run import Run

logger = logging.getLogger(__name__)


def compare_runs(runs: Sequence[Path], output: Path | None) -> None:
    """By default a lone run gets its own `report.html` anew, and several get `comparison.html` in this folder."""
    folders = [RunFolder(path) for path in runs]
    found = [Run.read(folder) for folder in folders]
    output = (output or (folders[0].report if len(folders) == 1 else Path("comparison.html"))).expanduser()
    try:
        write_report(found, output)
    except UserError as error:
        raise UserError(f"{error} Name another file with --output.") from None
    except OSError as error:
        raise UserError(f"{output} cannot be written: {error.strerror}. Name another file with --output.") from None
    logger.info("The report is in %s.", output)
