"""`dataset.streaming`: what is fetched, and that a longer run continues a shorter one."""

import gzip
import json
from collections import Counter
from itertools import chain

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from meshtune import UserError, load_config
from meshtune.cli import main
from meshtune.components.config.dataset import DatasetConfig, PackedSequenceConfig
from meshtune.components.config.method import RowKind
from meshtune.components.data import corpus as corpus_module
from meshtune.components.data.batching.global_batch import GlobalBatches
from meshtune.components.data.corpus import load_corpus
from meshtune.components.data.tokenizing import blocks
from tests.harness import Job, results
from tests.tiny_models import random_rows
from tests.unit_tests.data.fake_dataset_hub import FakeDatasetHub
from tests.unit_tests.data.helpers import TOKENIZER, assistant, samples_of, texts_of, user, write_jsonl
from tests.unit_tests.model.fake_hub import NAME

BATCH = 4


@pytest.fixture
def small_blocks(monkeypatch):
    """Blocks end at rows 8, 16, 32, 64, 96 and so on. The cache does not know of it, so each test needs own files."""
    monkeypatch.setattr(blocks, "_FIRST", 8)
    monkeypatch.setattr(blocks, "_LARGEST", 32)
    monkeypatch.setattr(corpus_module, "ROWS_TO_HOLD_OUT_FROM", 16)


def write_shards(folder, rows, size, ending="jsonl"):
    folder.mkdir(exist_ok=True)
    for number, start in enumerate(range(0, len(rows), size)):
        path, own = folder / f"train-{number}.{ending}", rows[start : start + size]
        if ending == "parquet":
            pq.write_table(pa.Table.from_pylist(own), path, 1000, use_dictionary=False, compression=None)
        elif ending == "csv":
            path.write_text("text\n" + "".join(f"{row['text']}\n" for row in own))
        elif ending == "jsonl.gz":
            path.write_bytes(gzip.compress("\n".join(map(json.dumps, own)).encode()))
        else:
            write_jsonl(path, own)
    return folder


def stream(datasets, steps, *, pack=0, seed=0, kind=RowKind(), validation=()):  # noqa: B008
    configs = [
        [DatasetConfig(**{"streaming": True, **keys, "path": str(keys["path"])}) for keys in section]
        for section in (datasets, validation)
    ]
    packing = PackedSequenceConfig(packed_sequence_size=pack)
    corpus = load_corpus(
        *configs, packing, tokenizer=TOKENIZER, vocab_size=1000, seed=seed, kind=kind, units=steps * BATCH
    )
    batches = GlobalBatches(corpus.train, BATCH, seed)
    return corpus, [[(one.origin, *one.input_ids.tolist()) for one in batches[step + 1]] for step in range(steps)]


def hub_of(folder):
    hub = FakeDatasetHub()
    hub.push(folder)
    return hub


@pytest.mark.parametrize("ending", ["jsonl", "jsonl.gz", "csv", "parquet"])
def test_later_shards_are_not_fetched(tmp_path, ending):
    rows = [{"text": f"{number:04}"} for number in range(1800)]
    hub, keys = hub_of(write_shards(tmp_path / "repo", rows, 300, ending)), {"path": NAME, "shuffle": False}
    with hub.serving(tmp_path / "hub"):
        corpus, _ = stream([keys], 10)
        assert texts_of(corpus) == [f"{number:04}<|eos|>" for number in range(256)]
        assert hub.shards_fetched() == [f"train-0.{ending}"]
        corpus, steps = stream([keys], 100)
        assert steps[-1][-1][0] == f"train-1.{ending}:{100 + (ending == 'csv')}"
        assert hub.shards_fetched() == [f"train-0.{ending}", f"train-1.{ending}"]


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_of_a_large_file_only_the_start_is_fetched_and_only_once(tmp_path, ending):
    rows = [{"text": str(number), "padding": "x" * 1000} for number in range(40_000)]
    hub = hub_of(write_shards(tmp_path / "repo", rows, len(rows), ending))
    with hub.serving(tmp_path / "hub"):
        _, first = stream([{"path": NAME}], 2)
        sent = hub.bytes_sent
        assert 0 < sent < 12_000_000  # Of 40 MB.
        assert (stream([{"path": NAME}], 2)[1], hub.bytes_sent) == (first, sent)


def test_what_only_the_library_reads_is_streamed_shard_by_shard_too(tmp_path):
    folder = write_shards(tmp_path / "repo", [{"text": str(n), "n": n % 2} for n in range(1800)], 600, "parquet")
    options = "{config_name: a, data_files: '*.parquet', columns: [text]}"
    (folder / "README.md").write_text(f"---\nconfigs: [{options}]\n---\n")
    with hub_of(folder).serving(tmp_path / "hub") as hub:
        corpus, steps = stream([{"path": NAME, "shuffle": False}], 100)
    assert steps[-1][-1][0] == "train-0.parquet:400"
    assert not corpus.train[0].store.summary.remarks  # Such as on a column that is not used.
    assert hub.shards_fetched() == ["train-0.parquet"]


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_new_rows_are_not_hidden_by_the_cache(tmp_path, ending):
    hub, folder = FakeDatasetHub(), tmp_path / "repo"
    with hub.serving(tmp_path / "hub"):
        for word in ("old", "newer"):
            write_shards(folder, [{"text": word}], 1, ending)
            (folder / "README.md").write_text(f"---\nconfigs: [{{config_name: a, data_files: '*.{ending}'}}]\n---\n")
            hub.push(folder)
            for path in (NAME, folder, folder / f"train-0.{ending}"):
                assert texts_of(stream([{"path": path}], 1)[0]) == [f"{word}<|eos|>"]


def exchange(number):
    return [user(f"{number}?"), assistant("so " * (number % 7) + "yes")]


CASES = {
    "samples": ({}, {}, lambda n: {"messages": exchange(n)}),
    "in order": ({"shuffle": False}, {}, lambda n: {"messages": exchange(n)}),
    "packs": ({}, {"pack": 64}, lambda n: {"messages": exchange(n)}),
    "held out": ({"validation_share": 0.25}, {"pack": 64}, lambda n: {"messages": exchange(n)}),
    "skipped": ({"skip_broken_rows": True}, {}, lambda n: {"messages": exchange(n) if n % 40 < 15 else []}),
    "documents": ({"max_length": 8}, {}, lambda n: {"text": f"{n} " * (1 + n % 5)}),
    "each reply": ({"train_on": "each_reply"}, {"pack": 90}, lambda n: {"messages": exchange(n) * (1 + n % 3)}),
    "pairs": ({}, {"kind": RowKind(pairs=True)}, lambda n: {"prompt": str(n), "chosen": "a", "rejected": "b"}),
    "prompts": ({}, {"kind": RowKind(prompts=True)}, lambda n: {"prompt": str(n)}),
}


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(("keys", "options", "row"), CASES.values(), ids=CASES)
def test_a_longer_run_continues_a_shorter_one(tmp_path, keys, options, row):
    keys = keys | {"path": write_shards(tmp_path / "rows", list(map(row, range(150))), 25)}
    whole, longest = stream([keys], 200, **options)
    assert whole.has_epochs
    for steps in (1, 2, 4, 7):
        corpus, batches = stream([keys], steps, **options)
        assert not corpus.has_epochs
        assert batches == longest[:steps]
        assert (corpus.fingerprint, corpus.validation_fingerprint) == (whole.fingerprint, whole.validation_fingerprint)

    per_epoch = GlobalBatches(whole.train, BATCH, 0).steps_per_epoch
    first, second = (list(chain(*longest[start : start + per_epoch])) for start in (0, per_epoch))
    unstreamed, _ = stream([keys | {"streaming": False, "validation_share": 0}], 1, **options)
    held = [(one.origin, *one.input_ids.tolist()) for one in samples_of(whole.validation or ())]
    assert len(held) == 4 * ("validation_share" in keys)
    assert sorted(first + held) == sorted((one.origin, *one.input_ids.tolist()) for one in samples_of(unstreamed.train))
    assert sorted(first) == sorted(second)
    assert (first == second) == (stream([keys], 7, seed=1, **options)[1] == batches) == ("shuffle" in keys)


@pytest.mark.usefixtures("small_blocks")
def test_a_mix_keeps_its_shares_and_repeats_what_ends(tmp_path):
    mix = [
        {"path": write_jsonl(tmp_path / f"{name}.jsonl", [{"text": str(n)} for n in range(count)]), **keys}
        for name, count, keys in [
            ("large", 500, {"weight": 5}),
            ("short", 20, {"weight": 2}),
            ("whole", 7, {"weight": 1, "streaming": False}),
        ]
    ]
    whole, longest = stream(mix, 40)
    for steps in (1, 3, 17):
        corpus, batches = stream(mix, steps)
        assert (batches, corpus.fingerprint) == (longest[:steps], whole.fingerprint)
    times = Counter(origin for origin, *_ in chain(*longest))
    of_each = {
        name: Counter(n for origin, n in times.items() if name in origin) for name in ("large", "short", "whole")
    }
    assert of_each == {"large": {1: 100}, "short": {2: 20}, "whole": {3: 6, 2: 1}}
    assert whole.train[0].store.summary.rows == 128


@pytest.mark.usefixtures("small_blocks")
def test_raising_max_steps_ends_with_the_weights_of_a_straight_run(tmp_path, capsys):
    job, rows = Job.create(tmp_path, batch_size=BATCH), random_rows(100)
    hub = hub_of(write_shards(tmp_path / "repo", rows, 10))
    keys = f"dataset.path={NAME} dataset.streaming=true dataset.shuffle=true step_scheduler.max_steps="
    with hub.serving(tmp_path / "hub"):
        job.run(f"{keys}1")
        assert len(hub.shards_fetched()) == 1
        job.run(f"{keys}5")
        assert len(hub.shards_fetched()) == 4
        job.run(f"{keys}5 output_dir={tmp_path / 'straight'}")
        assert results(job) == results(job, tmp_path / "straight")

        for command, line in (("data", "Streamed for 5 steps"), ("plan", "5, streamed")):
            assert not main([command, "--config", str(job.yaml), *f"{keys}5".split()])
            assert line in capsys.readouterr().out
        assert len(hub.shards_fetched()) == 4

        # A row of the third block changes, which the fingerprint of the first does not show.
        shard, line = job.trainer(f"{keys}5").batches[5][0].origin.removeprefix("train-").split(".jsonl:")
        rows[10 * int(shard) + int(line) - 1] = rows[0]
        hub.push(write_shards(tmp_path / "repo", rows, 10))
        with pytest.raises(UserError, match="dataset: its rows or their tokens have changed"):
            job.run(f"{keys}6")


@pytest.mark.usefixtures("small_blocks")
def test_a_preference_run_scores_the_pairs_that_it_adds(tmp_path):
    sides = random_rows(80)
    rows = [{"chosen": chosen, "rejected": rejected} for chosen, rejected in zip(sides[::2], sides[1::2], strict=True)]
    job = Job.create(tmp_path, rows=rows, batch_size=BATCH)
    keys = "method.name=dpo dataset.streaming=true dataset.shuffle=true step_scheduler.max_steps="
    job.run(f"{keys}1")
    job.run(f"{keys}3")
    job.run(f"{keys}3 output_dir={tmp_path / 'straight'}")
    assert results(job) == results(job, tmp_path / "straight")


def test_ranks_train_a_stream_as_the_reference_does(tmp_path):
    job = Job.create(tmp_path, rows=random_rows(300))
    job.rows = job.rows[:16]
    job.check(2, ["dataset.streaming=true step_scheduler.max_steps=2 step_scheduler.local_batch_size=2"])


def test_what_a_stream_cannot_do_is_refused_by_name(job, tmp_path):
    keys, path = "dataset.streaming=true step_scheduler.max_steps=2", tmp_path / "rows.jsonl"
    mix = [{"path": str(path), "streaming": streaming, "weight": 1} for streaming in (True, False)]
    mix = f"dataset={json.dumps(mix, separators=',:')} step_scheduler.max_steps=2"
    cases = {
        "dataset.streaming=true": "Set step_scheduler.max_steps",
        mix.replace(',"weight":1', ""): "needs a weight for each",
        f"{mix} step_scheduler.num_epochs=1": "Set step_scheduler.num_epochs to null",
        f"{keys} dataset.path={NAME} dataset.split='train[:5]'": "set dataset.limit",
    }
    with hub_of(write_shards(tmp_path / "repo", job.rows, 10)).serving(tmp_path / "hub"):
        for message, hint in zip(job.refusals(cases), cases.values(), strict=True):
            assert hint in message


def test_an_interval_of_an_epoch_that_never_ends_gets_a_warning(tmp_path, caplog):
    job = Job.create(tmp_path, rows=random_rows(300))
    for streaming in (False, True):
        job.trainer(f"dataset.streaming={streaming} step_scheduler.max_steps=2 step_scheduler.ckpt_every_steps=epoch")
        assert ("give step_scheduler.ckpt_every_steps a number" in caplog.text) == streaming


def test_another_split_of_a_stream_is_streamed_too(job):
    config = load_config(job.yaml, ["dataset.path=a/b", "dataset.streaming=true", "validation_dataset.path=a/b"])
    assert config.validation_datasets[0].streaming


@pytest.mark.parametrize("value", [True, False])
def test_a_target_still_gets_its_own_streaming_key(value):
    config = DatasetConfig.model_validate({"_target_": "a.b", "streaming": value})
    assert (config.arguments, config.streaming) == ({"streaming": value}, False)
    assert DatasetConfig.model_validate(config.model_dump(by_alias=True)) == config
