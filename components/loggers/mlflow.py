"""MLflow."""

import logging
import os
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from meshtune.components.config.trackers import MlflowConfig
from meshtune.components.config.tree import flattened, without_passwords
from meshtune.components.errors import import_extra
from meshtune.components.loggers.trackers import Line, Outcome, TrackedRun

logger = logging.getLogger(__name__)

_ID_TAG = "meshtune.run_id"
_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_LONGEST_KEY, _LONGEST_VALUE = 240, 6000


class MlflowTracker:
    name = "mlflow"

    def __init__(self, config: MlflowConfig, run: TrackedRun) -> None:
        self._config, self._run = config, run
        self._mlflow = import_extra("mlflow", extra="mlflow", needed_for="mlflow")
        self._uri = config.tracking_uri or self._mlflow.get_tracking_uri()
        self._is_folder = urlsplit(self._uri).scheme in ("", "file")
        self._id = ""
        self._metric_keys: dict[str, str] = {}

    def start(self) -> None:
        if self._is_folder:
            # MLflow has retired its folder store, and keeps it for those who ask. Naming a folder is asking.
            os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        self._client = client = self._mlflow.MlflowClient(self._uri)
        stored = client.get_run(self._id) if self._id else self._find_or_create_run()
        self._id = stored.info.run_id
        client.update_run(self._id, status="RUNNING")

        # A parameter can never change, so a setting that a resume has changed becomes a tag.
        known, entities = stored.data.params, self._mlflow.entities
        settings = {_key(key): value[:_LONGEST_VALUE] for key, value in flattened(self._run.config).items()}
        changed = {f"changed.{key}": value for key, value in settings.items() if known.get(key, value) != value}
        client.log_batch(
            self._id,
            params=[entities.Param(key, value) for key, value in settings.items() if key not in known],
            tags=[entities.RunTag(key, value) for key, value in changed.items()],
        )
        logger.info("mlflow: run %s at %s.", self._id, without_passwords(self._uri))

    def send(self, lines: Sequence[Line]) -> None:
        metrics = [
            self._mlflow.entities.Metric(self._metric_key(key), value, int(1000 * line.time), line.step)
            for line in lines
            for key, value in line.values.items()
        ]
        self._client.log_batch(self._id, metrics)

    def finish(self, outcome: Outcome) -> None:
        self._client.set_terminated(self._id, _STATUS[outcome])

    def _metric_key(self, name: str) -> str:
        """A slash groups charts. In a folder store it also makes a folder, where `loss` and `loss/kl` would collide."""
        if name not in self._metric_keys:
            key, taken = "/".join(_key(part) or "_" for part in name.split("/")), self._metric_keys.values()
            if len(key) > _LONGEST_KEY or (self._is_folder and any(key.startswith(f"{other}/") for other in taken)):
                key = _key(name)
            while key in taken or (self._is_folder and any(other.startswith(f"{key}/") for other in taken)):
                key += "_"
            self._metric_keys[name] = key
        return self._metric_keys[name]

    def _find_or_create_run(self) -> Any:
        client, config, run = self._client, self._config, self._run
        if experiment := client.get_experiment_by_name(config.experiment_name):
            experiment_id = experiment.experiment_id
        else:
            experiment_id = client.create_experiment(config.experiment_name, config.artifact_location)
        if config.resume and (found := client.search_runs([experiment_id], f"tags.`{_ID_TAG}` = '{run.id}'")):
            return found[0]
        tags = {_key(key): value for key, value in (config.tags or {}).items()} | {_ID_TAG: run.id}
        if config.description:
            tags["mlflow.note.content"] = config.description
        return client.create_run(experiment_id, tags=tags, run_name=config.run_name or run.folder.resolve().name)


def _key(name: str) -> str:
    """MLflow refuses a whole batch for one key with an odd character, such as the `*` in a `tp_plan`."""
    return re.sub(r"[^\w. -]|^\.", "_", name)[:_LONGEST_KEY]
