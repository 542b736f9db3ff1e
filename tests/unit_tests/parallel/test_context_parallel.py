import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshtune.components.parallel.context import SHORTEST_PIECE, assign_spans
from tests.harness import Job
from tests.ranks import run_on_ranks
from tests.tiny_models import random_rows

CP = "distributed.cp_size=2"


def rows_of(*lengths):
    rows = [[(7 * length + 3 * index * index) % 127 for index in range(length)] for length in lengths]
    return [{"input_ids": ids, "labels": [-100, -100, *ids[2:]]} for ids in rows]


def test_loss_does_not_diverge_with_cp_and_micro_batches_above_one(tmp_path):
    job = Job.create(tmp_path, rows=rows_of(5, 8, 13, 16) * 2, batch_size=4)
    job.check(2, [f"{CP} step_scheduler.local_batch_size={size}" for size in (1, 2, 4)])


@pytest.mark.parametrize("model", ["mistral", "gemma2", "granite", "gpt2", "llama_9_heads"])
def test_documents_windows_scales_and_caps_survive(tmp_path, model):
    Job.create(tmp_path, model, rows=rows_of(32, 9) + random_rows(7)).check(2, [CP])


@pytest.mark.parametrize(("model", "size"), [("llama", 4), ("gemma2", 3)])
def test_long_documents_that_are_cut_in_pieces(tmp_path, model, size):
    rows = rows_of(2 * size * SHORTEST_PIECE + 13, 11)
    rows.append(
        {"input_ids": [*rows[0]["input_ids"][:-5], 1, 2, 3], "labels": [-100] * (len(rows[0]["labels"]) - 4) + [2, 3]}
    )
    Job.create(tmp_path, model, rows=[*rows, rows[1]], batch_size=3).check(size, [f"distributed.cp_size={size}"])


def test_packs(tmp_path):
    job = Job.create(tmp_path, rows=rows_of(3, 5, 7, 9), batch_size=4)
    job.check(2, [f"{CP} packed_sequence.packed_sequence_size=16 step_scheduler.local_batch_size=1"])


def test_a_rank_with_no_labels_or_no_real_tokens(tmp_path):
    rows = [{"input_ids": list(range(12)), "labels": [-100] * 11 + [11]}, {"input_ids": [4, 5], "labels": [4, 5]}]
    Job.create(tmp_path, rows=rows, batch_size=1).check(2, [CP, f"{CP} distributed.strategy=megatron_fsdp"])


def test_a_recurrent_model_is_refused(tmp_path):
    for (message,) in run_on_ranks(2, Job.create(tmp_path, "qwen3_next").refusals, [CP]):
        assert "cp_size=1" in message


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 3000), min_size=1, max_size=8), st.integers(2, 8))
def test_every_token_is_dealt_once_and_the_work_is_even(lengths, ranks):
    lengths += [ranks - sum(lengths) % ranks]
    dealt = [
        [(s.segment, index) for s in spans for index in range(s.start, s.stop)]
        for spans in assign_spans(lengths, ranks)
    ]
    every_token = [(segment, index) for segment, length in enumerate(lengths) for index in range(length)]
    assert sorted(token for tokens in dealt for token in tokens) == every_token
    assert len({len(tokens) for tokens in dealt}) == 1
    # Only what is not cut in pieces can be uneven, and that attends to little or is a few tokens.
    attended = [sum(index for _, index in tokens) / len(tokens) for tokens in dealt]
    assert max(attended) - min(attended) <= 2 * ranks * SHORTEST_PIECE


def test_one_long_sequence_is_perfectly_balanced():
    assert len({sum(sum(range(s.start, s.stop)) for s in spans) for spans in assign_spans([8192], 4)}) == 1
