"""Lengths, hold-out, packs, mixes and the order of global batches."""

import random
import shutil
from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshtune.components.data.batching.global_batch import GlobalBatches
from meshtune.components.data.batching.packing import pack
from meshtune.components.data.tokenizing.fitting import split_document
from meshtune.components.errors import UserError
from tests.tokenizers import CHAT_TEMPLATE
from tests.unit_tests.data.helpers import TOKENIZER, load, load_mix, samples_of, texts_of, tokens_of, write_jsonl

SEEDED = settings(derandomize=True, max_examples=200, deadline=None, database=None)


def numbered(path, numbers):
    """Rows of unequal length that can be told apart by their first token."""
    return write_jsonl(path, [{"input_ids": [number] * (2 + number % 7)} for number in numbers])


def numbers_in(samples):
    return [int(sample.input_ids[0]) for sample in samples]


def epoch_of(batches, epoch):
    steps = range((epoch - 1) * batches.steps_per_epoch + 1, epoch * batches.steps_per_epoch + 1)
    return [number for step in steps for number in numbers_in(batches[step])]


def test_file_order_and_a_short_last_batch(tmp_path):
    batches = GlobalBatches(load(numbered(tmp_path / "a.jsonl", range(10)), shuffle=False).train, 8, seed=0)
    assert batches.steps_per_epoch == 2
    assert [numbers_in(batches[step]) for step in (1, 2, 3)] == [list(range(8)), [8, 9], list(range(8))]
    assert [batches.epoch(step) for step in (1, 2, 3, 4, 5)] == [1, 1, 2, 2, 3]


@pytest.mark.parametrize("pack_size", [0, 16])
def test_a_shuffled_epoch_has_each_row_once_and_any_step_stands_alone(tmp_path, pack_size):
    data = load(numbered(tmp_path / "a.jsonl", range(50)), pack=pack_size).train
    batches = GlobalBatches(data, 4, seed=1)
    first, second = epoch_of(batches, 1), epoch_of(batches, 2)

    assert sorted(first) == sorted(second) == list(range(50))
    assert len({tuple(order) for order in (first, second, sorted(first), epoch_of(GlobalBatches(data, 4, 2), 1))}) == 4
    assert epoch_of(GlobalBatches(data, 7, seed=1), 2) == second
    for step in (1000, 2, 17):
        assert numbers_in(GlobalBatches(data, 4, seed=1)[step]) == numbers_in(batches[step])


@pytest.mark.parametrize("count", [1, 5, 7])
def test_validation_rows_come_once_in_order_and_unpacked(tmp_path, count):
    train, validation = numbered(tmp_path / "a.jsonl", [0, 7]), numbered(tmp_path / "b.jsonl", range(count))
    corpus = load_mix([{"path": train}], [{"path": validation}], pack=4)
    batches = GlobalBatches(corpus.validation, 4, seed=3)
    assert epoch_of(batches, 1) == list(range(count))
    assert batches.steps_per_epoch == -(-count // 4)
    assert corpus.longest == count + 1


def test_rows_that_max_length_cuts_or_drops_are_counted(tmp_path, caplog):
    rows = [{"prompt": "x" * 40, "completion": "y"}, {"prompt": "x", "completion": "y" * 40}]
    path = write_jsonl(tmp_path / "a.jsonl", [*rows, {"prompt": "x", "completion": "y"}])

    assert [len(ids) for ids, _ in tokens_of(load(path, max_length=16))] == [16, 14]
    assert (
        "1 of 3 rows are dropped, as no label is left within dataset.max_length (16). First: a.jsonl:1" in caplog.text
    )
    assert "1 of 3 rows are cut to dataset.max_length (16), and lose their end. First: a.jsonl:2" in caplog.text
    with pytest.raises(UserError, match=r"no token to train on.*dataset.max_length \(16\)"):
        load(path, max_length=16, limit=1)
    with pytest.raises(UserError, match=r"packed_sequence.packed_sequence_size \(16\)"):
        load(path, pack=16, limit=1)


def test_a_long_document_is_split_and_held_out_whole(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": letter * 99} for letter in "wxyz"])
    corpus = load(path, pack=16, validation_share=0.25)
    held = "".join(TOKENIZER.decode(sample.input_ids) for sample in samples_of(corpus.validation))

    assert corpus.longest == 16
    assert held == held[0] * 99 + "<|eos|>"
    assert "".join(texts_of(corpus)) == "".join(letter * 99 + "<|eos|>" for letter in "wxyz" if letter != held[0])


@SEEDED
@given(length=st.integers(2, 100), max_length=st.integers(3, 20))
def test_pieces_cover_a_document_and_each_holds_a_label(length, max_length):
    pieces = split_document(length, max_length)
    assert [position for low, high in pieces for position in range(low, high)] == list(range(length))
    assert all(2 <= high - low <= max_length for low, high in pieces)


@SEEDED
@given(lengths=st.lists(st.integers(1, 32), max_size=60), size=st.integers(32, 80))
def test_packs_hold_each_sample_once_and_close_only_when_nothing_fits(lengths, size):
    order, bounds = pack(lengths, size)
    assert sorted(order) == list(range(len(lengths)))
    assert (bounds[0], bounds[-1]) == (0, len(lengths))
    for low, high in pairwise(bounds):
        room = size - sum(lengths[position] for position in order[low:high])
        assert 0 <= room < size
        assert all(lengths[position] > room for position in order[high:])


@pytest.mark.parametrize(("typical", "spread"), [(5.3, 0.3), (5.5, 1.0)])
def test_packs_are_at_least_98_percent_full(typical, spread):
    draw = random.Random(0)
    lengths = [min(2048, 40 + int(draw.lognormvariate(typical, spread))) for _ in range(5000)]
    assert sum(lengths) / (2048 * (len(pack(lengths, 2048)[1]) - 1)) >= 0.98


def test_a_batch_counts_packs(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [number] * 5} for number in range(9)])
    batches = GlobalBatches(load(path, pack=10, shuffle=False).train, 2, seed=0)
    assert [numbers_in(batches[step]) for step in (1, 2, 3)] == [[0, 1, 2, 3], [4, 5, 6, 7], [8]]


def test_a_mix_without_weights_has_every_row_once(tmp_path):
    paths = numbered(tmp_path / "a.jsonl", range(10)), numbered(tmp_path / "b.jsonl", range(10, 40))
    in_order = load_mix([{"path": path, "shuffle": False} for path in paths])
    shuffled = epoch_of(GlobalBatches(load_mix([{"path": path} for path in paths]).train, 8, seed=0), 1)
    assert epoch_of(GlobalBatches(in_order.train, 8, seed=0), 1) == sorted(shuffled) == list(range(40))
    assert max(shuffled[:10]) >= 10


def test_weights_are_shares_and_no_row_is_left_out_for_good(tmp_path):
    small, large = numbered(tmp_path / "a.jsonl", range(10)), numbered(tmp_path / "b.jsonl", range(10, 40))
    batches = GlobalBatches(load_mix([{"path": small, "weight": 3}, {"path": large, "weight": 1}]).train, 8, seed=0)
    seen = Counter(number for epoch in (1, 2, 3) for number in epoch_of(batches, epoch))
    assert seen == {number: 9 if number < 10 else 1 for number in range(40)}


def test_held_out_rows_are_not_trained_on(tmp_path):
    path = numbered(tmp_path / "a.jsonl", range(100))
    corpus = load(path, validation_share=0.1)
    held = numbers_in(samples_of(corpus.validation))
    assert len(held) == 10
    assert sorted(held + epoch_of(GlobalBatches(corpus.train, 8, seed=0), 1)) == list(range(100))
    assert held != numbers_in(samples_of(load(path, validation_share=0.1, seed=1).validation))


def test_validation_rows_that_are_also_trained_on_are_counted(tmp_path, caplog):
    train, validation = numbered(tmp_path / "a.jsonl", range(10)), numbered(tmp_path / "b.jsonl", range(7, 12))
    load_mix([{"path": train}], [{"path": validation}])
    assert "3 of 5 validation rows also occur in the training data" in caplog.text


def test_validation_data_takes_the_training_datas_chat_template(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b"}])
    corpus = load_mix([{"path": path, "chat_template": "Hello" + CHAT_TEMPLATE}], [{"path": path}])
    assert TOKENIZER.decode(samples_of(corpus.validation)[0].input_ids).startswith("Hello<|im_start|>")


@pytest.mark.parametrize(
    ("train", "validation", "message"),
    [
        ([{"weight": 1}, {}], [], "Set it for all or for none"),
        ([{}], [{"weight": 1}], "validation_dataset.weight applies only to training data"),
        ([{"validation_share": 0.5}], [], "leaves nothing"),
        ([{}, {"chat_template": "Hello" + CHAT_TEMPLATE}], [], "several chat templates"),
    ],
)
def test_mixes_that_make_no_sense(tmp_path, train, validation, message):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b"}])
    with pytest.raises(UserError, match=message):
        load_mix(*([{"path": path, **keys} for keys in entries] for entries in (train, validation)))


def test_the_fingerprint_follows_the_samples_and_their_order_and_nothing_else(tmp_path):
    path = numbered(tmp_path / "a.jsonl", range(20))
    same = [load(path), load(shutil.copy(path, tmp_path / "moved.jsonl")), load(path, max_length=99, limit=20)]
    assert len({corpus.fingerprint for corpus in same}) == 1
    assert load(path, shuffle=False, seed=1).fingerprint == load(path, shuffle=False, seed=2).fingerprint

    changes = [{}, {"seed": 1}, {"shuffle": False}, {"limit": 19}, {"max_length": 7}, {"pack": 16}, {"pack": 24}]
    different = [load(path, **keys) for keys in (*changes, {"validation_share": 0.1})]
    different.append(load(numbered(path, range(19, -1, -1))))
    assert len({corpus.fingerprint for corpus in different}) == len(different)
