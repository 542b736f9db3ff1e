"""Model types on a layout: running them in forked processes, and saying what came of each."""

import contextlib
import io
import json
import logging
import os
import shutil
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any
from unittest import mock

import transformers
import yaml

from benchmarks.census.pictures import difference_from_processor
from benchmarks.census.replies import difference_from_stock, stock_reply
from benchmarks.census.tiny import save_tiny_model
from benchmarks.census.tiny_images import ROWS_OF_A_STEP, census_rows, save_tiny_image_model
from meshtune import UserError, load_config
from meshtune.components.model.source import ModelSource
from meshtune.components.model.structure import blocks
from meshtune.components.parallel import shards
from meshtune.recipes import verify
from meshtune.recipes.finished_run import frozen_on_one_device
from meshtune.recipes.trainer import Trainer
from tests.ranks import run_on_ranks
from tests.tiny_models import random_rows, write_rows

LAYOUTS = {
    "alone": (1, []),
    "fsdp2": (2, []),
    "tp2": (2, ["distributed.tp_size=2"]),
    "cp2": (2, ["distributed.cp_size=2"]),
    "pp2": (2, ["distributed.pp_size=2"]),
    "ep2": (2, ["distributed.ep_size=2"]),
    "sampler": (1, []),
}
IMAGE_LAYOUTS = ("alone", "fsdp2")
TIMEOUT_SECONDS = 60
_ROWS = 4
_WHY_NOT = "not_buildable.txt"


class Outcome(StrEnum):
    FAST = "fast"
    PLAIN = "plain"
    REFUSED = "refused"
    NOT_BUILDABLE = "not buildable"
    FAULT = "FAULT"


@dataclass(frozen=True)
class Cell:
    outcome: Outcome
    reason: str = ""
    sharded: float | None = None
    """Under TP, the share of the blocks' parameters that are cut."""

    @property
    def counts(self) -> bool:
        return self.outcome in (Outcome.FAST, Outcome.PLAIN) and (self.sharded is None or self.sharded >= 0.5)


def stored_cell(folder: Path, model_type: str, layout: str) -> Cell | None:
    file = folder / model_type / f"{layout}.json"
    if not file.exists():
        return None
    fields = json.loads(file.read_text())
    return Cell(**fields | {"outcome": Outcome(fields["outcome"])})


def run_cells(folder: Path, model_types: list[str], layout: str, images: bool = False) -> list[Cell]:
    """Also stores each cell, beside its model and what its run printed.

    The types share their processes, since warming those up costs as much as a cell. After a crash or a hang, each
    gets its own, to show whose fault that was.
    """
    homes = [folder / model_type for model_type in model_types]
    try:
        cells = _run_together(homes, layout, images)
    except AssertionError as failure:  # A rank has raised, died or hung.
        if len(homes) > 1:
            return [cell for model_type in model_types for cell in run_cells(folder, [model_type], layout, images)]
        with (homes[0] / f"{layout}.log").open("a") as log:
            print(failure, file=log)
        cells = [Cell(Outcome.FAULT, (str(failure).strip().splitlines() or ["a rank died"])[-1])]
    for home, cell in zip(homes, cells, strict=True):
        (home / f"{layout}.json").write_text(json.dumps(asdict(cell)))
    return cells


def _run_together(homes: list[Path], layout: str, images: bool) -> list[Cell]:
    for home in homes:
        home.mkdir(parents=True, exist_ok=True)
    if new := [home for home in homes if not any((home / name).exists() for name in ("job.yaml", _WHY_NOT))]:
        run_on_ranks(1, _each, _build, new, images, timeout=TIMEOUT_SECONDS)
    cells = {}
    if built := [home for home in homes if (home / "job.yaml").exists()]:
        work = _sample if layout == "sampler" else _verify
        by_rank = run_on_ranks(LAYOUTS[layout][0], _each, work, built, layout, timeout=TIMEOUT_SECONDS)
        cells = {home: _agreed(of_ranks) for home, *of_ranks in zip(built, *by_rank, strict=True)}
    return [cells.get(home) or Cell(Outcome.NOT_BUILDABLE, (home / _WHY_NOT).read_text()) for home in homes]


def _agreed(cells: list[Cell]) -> Cell:
    if len({cell.outcome for cell in cells}) > 1:
        return Cell(Outcome.FAULT, f"the ranks disagree: {', '.join(cell.outcome for cell in cells)}")
    return cells[0]


def _each(work: Callable[..., Any], homes: list[Path], *arguments: Any) -> list[Any]:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    return [work(home, *arguments) for home in homes]


def _build(home: Path, images: bool) -> None:
    try:
        (save_tiny_image_model if images else save_tiny_model)(home.name, home / "model")
    except Exception as error:  # Only stock transformers has run a model so far.
        shutil.rmtree(home / "model", ignore_errors=True)
        (home / _WHY_NOT).write_text(" ".join([f"{type(error).__name__}:", *str(error).split()]))
        return
    rows, size = (census_rows(home / "images"), ROWS_OF_A_STEP) if images else (random_rows(_ROWS), _ROWS)
    job: dict[str, Any] = {
        "precision": "fp32",
        "model": {"pretrained_model_name_or_path": str(home / "model")},
        "dataset": {"path": str(write_rows(home / "rows.jsonl", rows))},
        "step_scheduler": {"global_batch_size": size, "local_batch_size": size // 2},
        "optimizer": {"lr": 1e-3},
    }
    if images:
        job["model"]["freeze"], job["dataset"]["shuffle"] = [], False
    (home / "job.yaml").write_text(yaml.safe_dump(job))


def _verify(home: Path, layout: str) -> Cell:
    os.environ["MESHTUNE_CACHE"] = str(home / "tokens")
    output, trainers, images = io.StringIO(), [], (home / "images").exists()
    logger = logging.getLogger("meshtune")
    logger.handlers = [logging.StreamHandler(output)]
    logger.setLevel(logging.INFO)

    def watched_trainer(*arguments: Any) -> Trainer:
        trainers.append(Trainer(*arguments))
        return trainers[0]

    try:
        with mock.patch.object(verify, "Trainer", watched_trainer), contextlib.redirect_stdout(output):
            passes = verify.verify(load_config(home / "job.yaml", LAYOUTS[layout][1]), steps=2 if images else 1)
    except UserError as refusal:
        # A refusal comes before training. A model that stock transformers has saved has to load, too.
        return Cell(Outcome.FAULT if trainers else Outcome.REFUSED, str(refusal).replace(str(home), "."))
    finally:
        if os.environ["RANK"] == "0":
            (home / f"{layout}.log").write_text(output.getvalue())
    lines = output.getvalue().splitlines()
    if not passes:
        return Cell(Outcome.FAULT, next((line.strip() for line in lines if "DIFFERS" in line), "it differs"))
    if images and (difference := difference_from_processor(trainers[0], home)):
        return Cell(Outcome.FAULT, difference)
    reasons = [line.partition(", because ")[2] for line in lines if line.startswith("Plain path")]
    outcome = Outcome.PLAIN if reasons else Outcome.FAST
    return Cell(outcome, reasons[-1] if reasons else "", _sharded_share(trainers[0]))


def _sample(home: Path, _layout: str) -> Cell:
    logging.getLogger("meshtune").setLevel(logging.ERROR)
    cached, uncached = (stock_reply(home / "model", use_cache) for use_cache in (True, False))
    try:
        engine = frozen_on_one_device(ModelSource.open(load_config(home / "job.yaml").model))
        # The fast sampler follows the forward that is trained, also where transformers' cache does not.
        use_cache = not engine.replica.path.flat or cached == uncached
        difference = difference_from_stock(engine, home / "model", use_cache)
    except UserError as refusal:
        return Cell(Outcome.FAULT if cached else Outcome.REFUSED, str(refusal).replace(str(home), "."))
    if difference:
        return Cell(Outcome.FAULT, difference)
    note = "" if use_cache else "it equals stock generate without a cache; with one, that differs or fails"
    return Cell(Outcome.FAST if engine.replica.path.flat else Outcome.PLAIN, note)


def _sharded_share(trainer: Trainer) -> float | None:
    if trainer.mesh.tp_size == 1:
        return None
    inside = tuple(f"{name}." for name in blocks(trainer.engine.model.model))
    weights = [weight for name, weight in trainer.engine.model.model.named_parameters() if name.startswith(inside)]
    cut = [weight for weight in weights if shards.local(weight).numel() < weight.numel()]
    return sum(weight.numel() for weight in cut) / max(1, sum(weight.numel() for weight in weights))
