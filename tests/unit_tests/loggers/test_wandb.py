import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

from tests.ranks import run_on_ranks

BLOCK, HEADER = 32768, 7
WHOLE, LAST = 1, 4


def wandb_records(file):
    """What the client would upload. The file is a LevelDB log: records, cut into fragments at block ends."""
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


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_wandb_gets_the_config_and_metrics_from_rank_zero_only(job):
    run_on_ranks(2, job.run, f"wandb.project=tests wandb.mode=offline validation_dataset.path={job.folder}/rows.jsonl")
    (file,) = job.output.glob("wandb/offline-run-*/*.wandb")
    records = list(wandb_records(file))
    (run,) = (record.run for record in records if record.HasField("run"))
    assert (run.project, as_dict(run.config.update)["optimizer"]["lr"]) == ("tests", 1e-3)
    history = [as_dict(record.history.item) for record in records if record.HasField("history")]
    for key in ("loss", "val_loss"):
        stored = [(row["step"], row[key]) for row in history if key in row]
        assert stored == [(line["step"], line[key]) for line in job.metrics(key)]


def test_a_resumed_run_is_the_same_wandb_run(job):
    for overrides in ("step_scheduler.max_steps=1", "step_scheduler.max_steps=2", "overwrite=true"):
        run_on_ranks(1, job.run, f"wandb.mode=offline {overrides}")
    files = sorted(job.output.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns)
    first, *resumed, replaced = (path.name for path in files)
    assert set(resumed) == {first} != {replaced}
