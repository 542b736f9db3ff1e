"""What a run reads from its folder and writes to it: where it starts, its metrics, checkpoints, model and report."""

import json
import logging
import sys
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from meshtune.components.checkpoint import export, state
from meshtune.components.checkpoint.assets import Assets
from meshtune.components.checkpoint.manifest import Manifest
from meshtune.components.checkpoint.resume import find_start
from meshtune.components.checkpoint.saver import Saver
from meshtune.components.checkpoint.storage import Reader
from meshtune.components.config.generation import short_names
from meshtune.components.config.loader import to_yaml
from meshtune.components.config.method import reference_key
from meshtune.components.config.tree import without_passwords
from meshtune.components.errors import RunError, UserError, explaining_os_errors, first_line
from meshtune.components.generation.rollouts import Rollouts
from meshtune.components.loggers.console import ConsoleLogger
from meshtune.components.loggers.mlflow import MlflowTracker
from meshtune.components.loggers.tensorboard import TensorBoardTracker
from meshtune.components.loggers.trackers import Outcome, TrackedRun, Tracker, Trackers
from meshtune.components.loggers.wandb import WandbTracker
from meshtune.components.model.lora import Lora, is_adapter_weight
from meshtune.components.model.settings import without_randomness
from meshtune.components.model.weights import fingerprint, source_keys
from meshtune.components.parallel.rank_zero import on_rank_0
from meshtune.components.run.folder import RunFolder, model_facts
from meshtune.components.run.metrics import JsonlLogger
from meshtune.recipes.best_step import BestStep
from meshtune.recipes.callbacks import Callback, call_back
from meshtune.recipes.report import RunReport
from meshtune.recipes.trainer import Trainer

logger = logging.getLogger(__name__)

_ROLLOUTS = "rollouts.json"


class RunRecord:
    """Every rank calls every method. Nothing on disk changes before `open`."""

    def __init__(self, folder: RunFolder, trainer: Trainer, callbacks: Sequence[Callback]) -> None:
        self._folder, self._trainer = folder, trainer
        self._callbacks = callbacks if trainer.mesh.rank == 0 else ()
        self._config = config = trainer.config
        self._loggers: list[JsonlLogger | ConsoleLogger] = []
        self._jsonl: JsonlLogger | None = None
        self._trackers = Trackers(())
        self._to_close = ExitStack()
        self._outcome: Outcome = "failed"
        self._reason = ""
        self._check_settings()

        self._manifest = _describe(trainer)
        self._attempt = self._manifest.attempt
        self._start = start = find_start(folder, self._manifest, config.overwrite, trainer.mesh)
        if start is not None:
            is_own = start.folder.resolve().parent == folder.checkpoints.resolve()
            run_id = start.manifest.run_id if is_own else self._manifest.run_id
            earlier = start.manifest
            self._manifest = replace(self._manifest, step=earlier.step, attempt=earlier.attempt, run_id=run_id)

        lines = RunFolder(start.folder).read_metrics() if start else []
        saved = [] if config.overwrite else [step for step in folder.saved_steps() if step <= self.step]
        self._best = BestStep(config, folder, lines, trainer.mesh.share(saved)[0])

        final = model_facts(folder.final)
        is_exported = (final.get("attempt"), final.get("step")) == (self._manifest.attempt, self.step)
        is_over = self.step >= trainer.total_steps or self.is_out_of_patience
        is_finished = is_exported and self._best.is_exported and is_over and not config.overwrite
        self.is_finished = trainer.mesh.share(is_finished)[0]
        if not self.is_finished:
            folder.check_is_writable()

        corpus, sharder = trainer.corpus, trainer.engine.sharder
        self._assets = Assets(trainer.source, sharder.model.model, corpus.templates, corpus.stop_token_ids)
        if trainer.source.has_scalar_head:
            last_tokens = {token for part in corpus.parts for token in set(part.store.last_tokens.tolist())}
            self._assets.pad_with_none_of(last_tokens | set(corpus.stop_token_ids))
        self._saver = Saver(config.checkpoint, folder, sharder, trainer.engine.optimizer, self._assets)

    @property
    def step(self) -> int:
        """The last step that the weights have seen."""
        return self._manifest.step

    @property
    def is_fresh(self) -> bool:
        return self._start is None

    @property
    def is_out_of_patience(self) -> bool:
        return self._best.is_out_of_patience

    def load_weights(self) -> None:
        trainer, start = self._trainer, self._start
        named = trainer.reference_source
        of_reference = fingerprint(named) if named else self._manifest.model_fingerprint
        if start is not None:
            trainer.reference.restore(start.folder, of_reference, reference_key(self._config.method))
        has_frozen_weights = len(state.stored_names(trainer.engine.sharder)) < len(trainer.engine.sharder.tensors)
        if start is None or has_frozen_weights or trainer.lacks_reference_scores:
            trainer.load_initial_weights()
        trainer.load_reference()
        has_reference = trainer.method.uses_reference or named is not None
        self._reference_files = (
            trainer.reference.files(of_reference) if has_reference and trainer.mesh.rank == 0 else {}
        )
        if start is not None:
            state.restore(
                trainer.engine.sharder, trainer.engine.optimizer, Reader(start.folder), start.manifest.optimizer_values
            )
            if (start.folder / _ROLLOUTS).exists():
                trainer.rollouts = Rollouts(*json.loads((start.folder / _ROLLOUTS).read_bytes()))
            logger.info("Resuming from %s.", start.folder)
        trainer.mesh.barrier()  # Every rank has read what it needs before rank 0 changes the folder.

    def open(self) -> None:
        config, manifest = self._config, self._manifest
        self._check_folder()
        if self._trainer.mesh.rank == 0:
            trackers = self._chosen_trackers()  # First: if one refuses, nothing has been overwritten yet.
            checkpoint = self._start.folder if self._start else None
            with explaining_os_errors():
                self._folder.start(to_yaml(config), checkpoint, self.step, config.overwrite)
                self._jsonl = JsonlLogger(self._folder.metrics)
            # They close in the reverse order, so the report does not wait for a tracker that hangs.
            self._trackers = Trackers(trackers)
            self._to_close.callback(lambda: self._trackers.close(self._outcome))
            report = RunReport(self._folder, self._trainer)
            self._to_close.callback(self._write_report, report)
            tasks = [f"val_{name}" for name in short_names(config.evaluation.metrics)] if config.evaluation else []
            console = self._to_close.enter_context(closing(ConsoleLogger(self.step, manifest.total_steps, tasks)))
            self._loggers += [self._jsonl, console]

    def close(self) -> None:
        """Call it while the exception that ends the run, if any, is being handled: the report quotes it."""
        with self._to_close:
            if self._outcome == "failed":
                self._note_failure(sys.exception())
            try:
                self._saver.wait()
            except RunError as error:
                self._note_failure(error)
                raise

    def log(self, **metrics: float) -> None:
        self._check_folder()
        for metric_logger in self._loggers:
            metric_logger.log(metrics)
        self._trackers.log(metrics)
        call_back(self._callbacks, metrics, self._trainer.mesh)

    def log_validation(self, step: int, metrics: dict[str, float]) -> None:
        line = {"step": step} | {f"val_{name}": value for name, value in metrics.items()}
        self._best.note(line)
        self.log(**line)

    def end_step(self, step: int, save: bool) -> None:
        self._saver.check()
        self._manifest = replace(self._manifest, step=step, attempt=self._attempt)
        rollouts, records = self._trainer.rollouts, {}
        if rollouts and self._trainer.mesh.rank == 0:
            with explaining_os_errors():
                self._folder.rollouts.mkdir(exist_ok=True)
                self._folder.rollout_file(step).write_text("".join(json.dumps(line) + "\n" for line in rollouts.lines))
        if not (self._config.checkpoint.enabled and (save or self._best.to_keep(or_step=step) == step)):
            return
        self._check_weights()  # Such a checkpoint would displace one that the run can go on from.
        if rollouts and step % self._trainer.batches.repeats:  # The weights that they came from are gone.
            records[_ROLLOUTS] = json.dumps(rollouts).encode()
        self._best.note_checkpoint(step)
        records |= {self._folder.metrics.name: self._metric_lines, **self._reference_files}
        self._saver.save(self._manifest, records, self._best.to_keep())

    def export(self) -> None:
        # The model is far smaller than its checkpoint, and may fit where that did not. `close` reports the failure.
        with suppress(RunError):
            self._saver.wait()
        self._check_folder()
        self._check_weights()
        sharder, source, peft = self._trainer.engine.sharder, self._trainer.source, self._config.peft
        of_adapter = set(self._trainer.engine.trainable_names)
        names = [name for name in sharder.everything if not peft or name in of_adapter or is_adapter_weight(name)]
        layers = export.final_layers(sharder, names, source, peft, self._config.seed)
        if peft and source.has_scalar_head:  # An adapter's folder cannot say how many labels and which padding it has.
            layers, peft = export.merged_layers(sharder, source, peft), None
        contents = layers, self._assets, source.dtype, peft, self._manifest, self._metric_lines
        write = partial(export.write, self._folder.final, *contents, check=self._folder.check_is_ours)
        try:
            on_rank_0(sharder.mesh, write, gathering=layers)
        except UserError as error:  # Weights that do not fit their dtype are the run's failure, and no bad input.
            raise RunError(str(error)) from None
        logger.info("The model is in %s.", self._folder.final)
        if sharder.mesh.rank == 0 and self._config.checkpoint.keep_best:
            self._saver.check()
            self._best.export()
        self._best.say()
        self._outcome = "finished"

    def say_how_to_go_on(self, reason: str) -> None:
        self._saver.wait()
        self._outcome, self._reason = "stopped", f"{reason}."
        enabled = self._config.checkpoint.enabled
        how = "Run the same command to go on" if enabled else "With checkpoint.enabled=false, it cannot be resumed"
        without = ", without --overwrite" if enabled and self._config.overwrite else ""
        logger.info("%s after step %d of %d. %s%s.", reason, self.step, self._manifest.total_steps, how, without)
        self._trainer.mesh.barrier()  # The first rank to exit ends the others.

    @property
    def _metric_lines(self) -> bytes:
        return self._jsonl.contents if self._jsonl else b""

    def _write_report(self, report: RunReport) -> None:
        if self._folder.is_ours:
            report.write(self._outcome, self._reason)

    def _check_folder(self) -> None:
        if any(self._trainer.mesh.max(not self._folder.is_ours)):
            raise self._folder.replaced_error()

    def _check_weights(self) -> None:
        if any(self._trainer.mesh.max(not state.has_finite_weights(self._trainer.engine.sharder))):
            raise RunError(
                f"The weights are not finite after step {self.step}, so they are neither saved nor exported. "
                "Try a lower optimizer.lr."
            )

    def _note_failure(self, error: BaseException | None) -> None:
        self._outcome = "stopped" if isinstance(error, KeyboardInterrupt) else "failed"
        self._reason = first_line(error) if error else ""

    def _chosen_trackers(self) -> list[Tracker]:
        config, manifest = self._config, self._manifest
        first_step = 0 if config.evaluation and self.is_fresh else self.step + 1
        run = TrackedRun(manifest.run_id, self._folder.path, without_passwords(manifest.config), first_step)
        trackers: list[Tracker] = []
        if config.wandb and config.wandb.enable:
            trackers.append(WandbTracker(config.wandb, run))
        if config.tensorboard:
            trackers.append(TensorBoardTracker(config.tensorboard, run))
        if config.mlflow:
            trackers.append(MlflowTracker(config.mlflow, run))
        return trackers

    def _check_settings(self) -> None:
        config, folder = self._config, self._folder
        if config.checkpoint.keep_best and self._trainer.corpus.validation is None:
            raise UserError("checkpoint.keep_best needs a validation_dataset, or dataset.validation_share.")
        replaced = folder.final.resolve(), folder.best.resolve()
        for source in filter(None, (self._trainer.source, self._trainer.reference_source)):
            for path in source.weight_folders:
                if any(map(path.is_relative_to, replaced)):
                    raise UserError(f"output_dir: this run would replace {path}, which it starts from. Choose another.")
        self._trainer.mesh.barrier()  # Rank 0 has made the folder by now.
        if config.checkpoint.enabled and not all(self._trainer.mesh.share(folder.path.is_dir())):
            raise UserError(f"output_dir: checkpoints need {folder.path} on a file system that all nodes share.")
        commits = self._trainer.mesh.share(self._trainer.source.commits)
        if any(other != commits[0] for other in commits):
            raise UserError("model: the ranks found different commits of it on the hub. Name one in model.revision.")
        is_adapter = config.peft and not self._trainer.source.has_scalar_head
        if is_adapter and config.model.subfolder and not self._trainer.source.adapter:
            logger.warning("An adapter does not carry model.subfolder. Load its base model from there yourself.")
        if is_adapter and without_randomness(config.model.overrides):
            logger.warning(
                "An adapter does not carry model.overrides. `meshtune export --merge` writes a model that does."
            )


def _describe(trainer: Trainer) -> Manifest:
    restore_from = trainer.config.checkpoint.restore_from
    return Manifest(
        step=0,
        total_steps=trainer.total_steps,
        run_id=uuid.uuid4().hex[:16],
        attempt=uuid.uuid4().hex[:16],
        config=trainer.config.model_dump(mode="json"),
        model_fingerprint=fingerprint(trainer.source),
        data_fingerprint=trainer.corpus.fingerprint,
        block_digests=[list(part.block_digests) for part in trainer.corpus.train if part.block_digests],
        validation_fingerprint=trainer.corpus.validation_fingerprint,
        base_model=trainer.source.base_model,
        commits=trainer.source.commits,
        reference_commits=trainer.reference_source.commits if trainer.reference_source else {},
        source_keys=source_keys(trainer.source),
        adapter=trainer.source.adapter.home.location if trainer.source.adapter else None,
        adapter_settings=trainer.config.peft.others if isinstance(trainer.config.peft, Lora) else None,
        vocab_size=trainer.source.vocab_size,
        new_rows=[trainer.source.new_rows.start, trainer.source.new_rows.stop],
        restored_from=restore_from and str(Path(restore_from).expanduser().resolve()),
    )
