"""Each tracker with its real client. The runs are in forked ranks, where a client's threads and hooks do no harm."""

import json
import logging
import os
import shutil
import socket
import struct
import sys
from logging.handlers import BufferingHandler

import pytest

from meshtune import UserError, load_config
from meshtune.components.config.trackers import MlflowConfig, TensorBoardConfig, WandbConfig
from meshtune.components.loggers import trackers, wandb
from meshtune.components.loggers.mlflow import MlflowTracker
from meshtune.components.loggers.tensorboard import TensorBoardTracker
from tests.ranks import run_on_ranks

BLOCK, HEADER = 32768, 7
WHOLE, LAST = 1, 4


@pytest.fixture(autouse=True)
def _clients_stay_on_this_machine(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "NETRC"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def silent_server(monkeypatch):
    """It takes connections, and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        monkeypatch.setenv("WANDB_BASE_URL", f"http://{address}")
        yield address


def wandb_records(file):
    """What the client would upload. The file is a LevelDB log: records, cut into fragments at block ends."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, pending = file.read_bytes(), HEADER, b""
    while position + HEADER <= len(data):
        if (room := -position % BLOCK) < HEADER:
            position += room
        _, length, kind = struct.unpack_from("<IHB", data, position)
        position += HEADER + length
        pending += data[position - length : position]
        if kind in (WHOLE, LAST):
            yield Record.FromString(pending)
            pending = b""


def wandb_runs(folder):
    """By id: the run's first record, and its lines."""

    def as_dict(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    runs = {}
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns):
        records = list(wandb_records(file))
        (run,) = (record.run for record in records if record.HasField("run"))
        lines = runs.setdefault(run.run_id, (run.project, as_dict(run.config.update), []))[2]
        for row in (as_dict(record.history.item) for record in records if record.HasField("history")):
            lines.append({key: value for key, value in row.items() if not key.startswith("_")})
    return list(runs.values())


def tensorboard_curves(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    return {key: [(event.step, event.value) for event in events.Scalars(key)] for key in events.Tags()["scalars"]}


def mlflow_runs(uri):
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name("tests").experiment_id], order_by=["start_time"])
    return [
        {
            "name": run.info.run_name,
            "status": run.info.status,
            "params": run.data.params,
            "tags": run.data.tags,
            "curves": {
                key: sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, key))
                for key in run.data.metrics
            },
        }
        for run in runs
    ]


def curves(lines):
    keys = {key for line in lines for key in line} - {"step"}
    return {key: [(line["step"], line[key]) for line in lines if key in line] for key in keys}


def in_float32(by_key):
    return {key: [(step, pytest.approx(value, rel=1e-7)) for step, value in points] for key, points in by_key.items()}


def start_resume_and_replace(job):
    """On two ranks. After each of the last two runs: metrics.jsonl, and what each tracker holds."""
    uri, stored = f"sqlite:///{job.folder}/mlflow.db", []
    trackers._SECONDS_TO_FINISH = 200  # On a busy machine, MLflow takes long to create its tables.
    sections = (
        "wandb.project=tests wandb.mode=offline tensorboard={} "
        f"mlflow.experiment_name=tests mlflow.tracking_uri={uri} mlflow.tags.team=7 mlflow.description=why "
        f"mlflow.artifact_location={job.folder}/artifacts validation_dataset.path={job.folder}/rows.jsonl"
    )
    for more in ("max_steps=2", "max_steps=3", "max_steps=1 overwrite=true"):
        job.run(f"{sections} step_scheduler.{more}")
        if os.environ["RANK"] == "0":
            found = wandb_runs(job.output), tensorboard_curves(job.output / "tensorboard"), mlflow_runs(uri)
            stored.append((job.metrics("step"), *found))
    return stored[1:]


def test_each_tracker_holds_the_runs_metrics_once_and_a_resume_continues_its_run(job):
    resumed, replaced = run_on_ranks(2, start_resume_and_replace, job)[0]

    lines, [(project, config, history)], tensorboard, [mlflow] = resumed
    assert [line["step"] for line in lines] == [1, 2, 2, 3, 3]
    assert (project, config["optimizer"]["lr"], history) == ("tests", 1e-3, lines)
    assert tensorboard == in_float32(curves(lines))
    assert (mlflow["name"], mlflow["status"], mlflow["curves"]) == ("run", "FINISHED", curves(lines))
    assert (mlflow["params"]["optimizer.lr"], mlflow["params"]["step_scheduler.max_steps"]) == ("0.001", "2")
    tags = {"team": "7", "mlflow.note.content": "why", "changed.step_scheduler.max_steps": "3"}
    assert tags.items() <= mlflow["tags"].items()

    lines, [_, (_, _, history)], tensorboard, [_, mlflow] = replaced
    assert (history, tensorboard, mlflow["curves"]) == (lines, in_float32(curves(lines)), curves(lines))


NAMES_IN_MLFLOW = {
    **{name: name for name in ("loss", "rewards/chosen", "val_rewards/accuracies")},
    "loss/kl": "loss_kl",
    "rewards": "rewards_",
    "a*": "a_",
    "a?": "a__",
    "/../b/": "_/_./b/_",
}


def send_names(folder):
    run = trackers.TrackedRun("id", folder, {"seed": 1}, 1)
    config = MlflowConfig(tracking_uri=f"{folder}/mlruns", experiment_name="tests")
    offline = wandb.WandbTracker(WandbConfig(mode="offline"), run)
    feeds = trackers.Trackers([MlflowTracker(config, run), TensorBoardTracker(TensorBoardConfig(), run), offline])
    feeds.log({"step": 1} | {name: index for index, name in enumerate(NAMES_IN_MLFLOW)})
    trackers._SECONDS_TO_FINISH = 200
    feeds.close("finished")
    return wandb_runs(folder), tensorboard_curves(folder / "tensorboard"), mlflow_runs(f"{folder}/mlruns")


def test_a_methods_names_keep_their_slashes_and_no_name_costs_a_tracker_its_metrics(tmp_path):
    [([(_, _, history)], tensorboard, [mlflow])] = run_on_ranks(1, send_names, tmp_path)
    expected = {name: [(1, index)] for index, name in enumerate(NAMES_IN_MLFLOW)}
    assert curves(history) == tensorboard == expected
    assert mlflow["curves"] == {NAMES_IN_MLFLOW[name]: points for name, points in expected.items()}


def run_in_an_outage(job, address):
    notes = BufferingHandler(1000)
    logging.getLogger("meshtune").addHandler(notes)

    with pytest.raises(UserError, match="wandb login"):
        job.run("wandb={}")
    assert not (job.output / "metrics.jsonl").exists()

    os.environ["WANDB_API_KEY"], wandb._SECONDS_TO_WAIT = "0" * 40, 1
    job.run(f"wandb.save_dir={job.folder} mlflow.tracking_uri={job.folder}/mlruns mlflow.experiment_name=tests")
    stored = job.metrics("step"), wandb_runs(job.folder), mlflow_runs(f"{job.folder}/mlruns")

    shutil.rmtree(job.output)
    trackers._SECONDS_TO_FINISH = 0.5
    job.run(f"mlflow.tracking_uri=http://me:secret@{address} tensorboard.log_dir={job.yaml}/below_a_file")
    return stored, "\n".join(record.getMessage() for record in notes.buffer)


def test_a_run_outlasts_a_server_that_hangs_and_a_folder_that_cannot_be_written(job, silent_server):
    [((lines, [(_, _, history)], [mlflow]), notes)] = run_on_ranks(1, run_in_an_outage, job, silent_server)
    assert "wandb cannot start online, so it logs offline" in notes
    assert (history, mlflow["curves"]) == (lines, curves(lines))

    assert "mlflow lacks the metrics from step 1 on (it does not answer)" in notes
    assert "tensorboard lacks the metrics from step 1 on" in notes
    assert len(job.metrics()) == 3
    assert (job.output / "final" / "model.safetensors").exists()
    assert "secret" not in notes + (job.output / "report.html").read_text()


@pytest.mark.parametrize("name", ["wandb", "tensorboard", "mlflow"])
def test_a_missing_client_is_named_before_anything_is_written(job, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(UserError, match=rf"pip install '\.\[{name}\]'"):
        job.run(f"{name}={{}}")
    assert not (job.output / "config.yaml").exists()


def test_automodels_keys_for_wandb(job, monkeypatch):
    assert load_config(job.yaml, ["wandb.save_dir=logs"]).wandb.dir == "logs"
    with pytest.raises(UserError, match="Keep one"):
        load_config(job.yaml, ["wandb.save_dir=logs", "wandb.dir=other"])
    monkeypatch.setitem(sys.modules, "wandb", None)
    job.run("wandb.enable=false")
    assert len(job.metrics()) == 3
