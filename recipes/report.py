"""The report that a run writes about itself, and `meshtune report`, which needs only the runs' folders."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from meshtune.components.data import overview
from meshtune.components.errors import UserError, root_cause
from meshtune.components.loggers.trackers import Outcome
from meshtune.components.report.page import write_report
from meshtune.components.report.run import Facts, Run
from meshtune.components.run.folder import RunFolder

if TYPE_CHECKING:
    from meshtune.recipes.trainer import Trainer

logger = logging.getLogger(__name__)


def compare_runs(runs: Sequence[Path], output: Path | None) -> None:
    """By default a lone run gets its own `report.html` anew, and several get `comparison.html` in this folder."""
    folders = [RunFolder(path) for path in runs]
    found = [Run.read(folder) for folder in folders]
    output = output or (folders[0].report if len(folders) == 1 else Path("comparison.html"))
    try:
        write_report(found, output)
    except UserError as error:
        raise UserError(f"{error} Name another file with --output.") from None
    except OSError as error:
        raise UserError(f"{output} cannot be written: {error.strerror}. Name another file with --output.") from None
    logger.info("The report is in %s.", output)


class RunReport:
    """Whatever goes wrong in here, the run goes on."""

    def __init__(self, folder: RunFolder, trainer: Trainer) -> None:
        self._folder, self._facts = folder, Facts()
        # Now, so that `meshtune report` can show a run that is still going, or that was killed.
        with _only_warning(folder.facts):
            self._facts = _facts_of(trainer)
            self._facts.write(folder.facts)

    def write(self, outcome: Outcome, reason: str) -> None:
        folder = self._folder
        with _only_warning(folder.facts):
            replace(self._facts, outcome=outcome, reason=reason).write(folder.facts)
        with _only_warning(folder.report):
            write_report([Run.read(folder)], folder.report)
            logger.info("The report is in %s.", folder.report)


def _facts_of(trainer: Trainer) -> Facts:
    part = trainer.corpus.train[0]
    first, tokenizer = int(part.samples.min()), trainer.source.tokenizer
    sample = part.store[first]
    return Facts(
        outcome="running",
        total_steps=trainer.total_steps,
        layout=trainer.layout,
        trained_parameters=trainer.trained_parameters,
        data=list(overview.counts(trainer.corpus)),
        sample_origin=sample.origin,
        sample=list(overview.passages(sample, tokenizer)),
        rejected=list(overview.passages(part.store[first + 1], tokenizer)) if trainer.corpus.kind.pairs else [],
    )


@contextmanager
def _only_warning(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning("Could not write %s: %s", path, root_cause(error))
