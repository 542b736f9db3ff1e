from collections import Counter
from itertools import chain

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from meshtune.components.data.batching.split import BatchSplitter
from meshtune.components.data.sample import Sample

# Three token values, so that duplicates and samples that are prefixes of others are common.
rows = st.lists(st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=8), min_size=1, max_size=12)
limits = st.sampled_from([1, 2, 5, 12, float("inf")])


def sample(row):
    ids, is_labelled = np.array(row).T
    return Sample(ids, np.where(is_labelled, ids, -100))


def predictions(batch):
    """How much weight each (context, target) has, read from the segments alone."""
    contexts, ends = [], []
    for segment in batch.segments:
        context = () if segment.parent is None else ends[segment.parent]
        for _ in range(segment.length):
            assert batch.positions[len(contexts)] == len(context)
            context = (*context, batch.input_ids[len(contexts)])
            contexts.append(context)
        ends.append(context)
    assert len(contexts) == len(batch)
    return Counter((contexts[index], target) for index, target, weight in batch.labels for _ in range(weight))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(rows, st.integers(1, 4), limits, limits, st.booleans(), st.booleans())
def test_every_label_is_predicted_once_from_its_own_context(rows, dp_size, max_samples, max_tokens, flat, share):
    samples = [sample(row) for row in rows]
    by_rank = BatchSplitter(dp_size, max_samples, max_tokens, flat, share).split(samples)
    assert len(by_rank) == dp_size
    assert len({len(batches) for batches in by_rank}) == 1
    expected = Counter(
        (tuple(s.input_ids[:index]), s.labels[index])
        for s in samples
        for index in range(1, len(s))
        if s.labels[index] >= 0
    )
    assert sum((predictions(batch) for batches in by_rank for batch in batches), Counter()) == expected


@settings(derandomize=True, max_examples=100, deadline=None)
@given(rows)
def test_each_needed_prefix_is_computed_exactly_once(rows):
    samples = [sample(row) for row in rows]
    prefixes = {tuple(s.input_ids[:stop]) for s in samples for stop in range(1, len(s)) if (s.labels[stop:] >= 0).any()}
    assert sum(map(len, BatchSplitter().split(samples)[0])) == len(prefixes)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(rows, st.integers(1, 3), st.sampled_from([2, 4, float("inf")]), limits, st.booleans())
def test_each_label_keeps_its_number_and_a_pair_that_fits_stays_whole(rows, dp_size, max_samples, max_tokens, share):
    samples = [sample(row) for row in rows[: len(rows) // 2 * 2]]
    labels = [(place // 2, index - 1, s.labels[index]) for place, s in enumerate(samples) for index in range(1, len(s))]
    labels = [label for label in labels if label[2] >= 0]
    batches = list(chain(*BatchSplitter(dp_size, max_samples, max_tokens, True, share).split(samples, group_size=2)))
    assert sorted(number for batch in batches for number in batch.requests[:, 2]) == list(range(len(labels)))
    homes = Counter()
    for batch in batches:
        for number, (token, target, _) in zip(batch.requests[:, 2], batch.labels[batch.label_rows], strict=True):
            assert (batch.positions[token], target) == labels[number][1:]
        pairs = {labels[number][0] for number in batch.requests[:, 2]}
        assert len(pairs) == 1 or len(batch) <= max(max_tokens, 8)
        homes.update(pairs)
    for pair, count in homes.items():
        assert count == 1 or len(samples[2 * pair]) + len(samples[2 * pair + 1]) > max_tokens


def test_a_pair_over_the_budget_is_split_only_where_that_saves_memory():
    def lengths(prompt, reply):
        pair = [Sample(ids, ids) for ids in (np.array([7] * prompt + [side] * (reply + 1)) for side in (0, 1))]
        return [len(batch) for batch in BatchSplitter(max_tokens=50).split(pair, group_size=2)[0]]

    assert lengths(100, 5) == [110]
    assert lengths(100, 50) == [150, 150]


def distinct_samples(lengths):
    return [Sample(np.full(length, index), np.full(length, index)) for index, length in enumerate(lengths)]


def test_the_token_budget_is_kept_and_the_work_is_even():
    by_rank = BatchSplitter(dp_size=2, max_tokens=100).split(distinct_samples([11] * 24))
    assert [[len(batch) for batch in batches] for batches in by_rank] == [[60, 60], [60, 60]]


def test_a_sample_over_the_budget_runs_alone():
    (batches,) = BatchSplitter(max_tokens=10).split(distinct_samples([31, 6, 6]))
    assert [len(batch) for batch in batches] == [30, 10]


def test_local_batch_size_caps_the_samples():
    (batches,) = BatchSplitter(max_samples=2).split(distinct_samples([4, 4, 4, 30, 4]))
    assert sorted(len(batch.segments) for batch in batches) == [1, 2, 2]


def test_a_long_shared_prefix_is_not_repeated_for_a_few_tokens_over_the_budget():
    samples = [Sample(ids, ids) for ids in (np.array([7] * 60 + [index] * 11) for index in range(6))]
    lengths = [
        [len(batch) for batch in BatchSplitter(max_tokens=100, prefix_allowance=allowance).split(samples)[0]]
        for allowance in (0, 19, 20)
    ]
    assert lengths == [[90, 90], [90, 90], [120]]
