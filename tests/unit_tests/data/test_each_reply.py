"""`train_on: each_reply`: a sample for each reply of a chat, all in one global batch."""

import pytest

from meshtune.components.config.method import PLAIN_ROWS
from meshtune.components.data.batching.global_batch import GlobalBatches
from meshtune.components.errors import UserError
from meshtune.components.generation.questions import good_rows
from tests import reference
from tests.harness import Job
from tests.tokenizers import plain_tokenizer
from tests.unit_tests.data.helpers import assistant, labelled, load, replies_of, samples_of, user, write_jsonl

BASE = plain_tokenizer(markers=("<|im_start|>", "<|im_end|>"))
SPLIT = {"chat_template": "chatml", "train_on": "each_reply", "tokenizer": BASE}


def chat(row, replies):
    turns = [(user(f"Q{row}.{n}"), assistant(f"A{n}", reasoning_content="hm" * (n + 1))) for n in range(replies)]
    return {"messages": [turn for exchange in turns for turn in exchange]}


def by_hand(row, replies):
    history = ""
    for n in range(replies):
        history += f"<|im_start|>user\nQ{row}.{n}<|im_end|>\n<|im_start|>assistant\n"
        prompt, reply = BASE.encode(history), BASE.encode(f"<think>\n{'hm' * (n + 1)}\n</think>\n\nA{n}<|im_end|>")
        line_break = BASE.encode("\n")
        yield {"input_ids": prompt + reply + line_break, "labels": [-100] * len(prompt) + reply + [-100]}
        history += f"A{n}<|im_end|>\n"


@pytest.fixture
def chats(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", [chat(row, 1 + row % 3) for row in range(30)])


def test_it_trains_as_the_samples_alone_do_and_computes_their_history_once(tmp_path):
    counts = [3, 1, 2, 4, 2]
    rows = [list(by_hand(*row)) for row in enumerate(counts)]
    job = Job.create(tmp_path, batch_size=2, vocab_size=len(BASE), max_position_embeddings=256)
    BASE.save_pretrained(job.model)
    write_jsonl(tmp_path / "rows.jsonl", [chat(*row) for row in enumerate(counts)])
    keys = "dataset.chat_template=chatml dataset.train_on=each_reply"
    batches = [[sample for row in rows[start : start + 2] for sample in row] for start in (0, 2, 4)]
    expected = reference.train(reference.load(job.model), batches)
    reference.assert_same_training(job.trace(f"{keys} step_scheduler.token_budget=100"), expected, keys)

    job.run(keys)
    step = job.metrics()[1]
    assert step["num_tokens"] == sum(len(sample["input_ids"]) for sample in batches[1])
    assert step["num_computed_tokens"] < len(rows[2][-1]["labels"] + rows[3][-1]["labels"]) + step["num_label_tokens"]


def test_reasoning_that_is_lost_is_reported_only_without_it(chats, caplog):
    load(chats, **SPLIT)
    assert "leaves out" not in caplog.text
    load(chats, **SPLIT | {"train_on": "replies"})
    assert "20 of 30 rows hold reasoning" in caplog.text
    assert "train_on: each_reply" in caplog.text


@pytest.mark.parametrize("pack", [0, 100, 400])
def test_a_row_stays_in_one_batch_and_on_one_side_of_the_hold_out(chats, pack):
    corpus = load(chats, pack=pack, validation_share=0.2, **SPLIT)
    batches = GlobalBatches(corpus.train, 4, seed=0)
    steps = [batches[step + 1] for step in range(batches.steps_per_epoch)]
    groups = [{sample.origin for sample in samples} for samples in (*steps, samples_of(corpus.validation))]
    assert sum(map(len, groups)) == len(set().union(*groups)) == 30
    assert sum(map(len, steps)) + len(samples_of(corpus.validation)) == 60
    assert pack or [len(group) for group in groups] == [4] * 6 + [6]


def test_untrained_replies_and_those_beyond_max_length_get_no_sample(tmp_path, caplog):
    row = chat(0, 4)
    row["messages"][1]["weight"] = 0
    third = list(by_hand(0, 3))[-1]
    corpus = load(write_jsonl(tmp_path / "a.jsonl", [row]), max_length=len(third["input_ids"]) - 15, **SPLIT)
    second, cut = replies_of(corpus, BASE)
    assert second == ["<think>\nhmhm\n</think>\n\nA1<|im_end|>"]
    assert cut[0].startswith("<think>")
    assert "1 of 1 rows are cut" in caplog.text


def test_metrics_judge_each_rows_last_reply(chats):
    judged = [part.store[index] for part, index in good_rows(load(chats, **SPLIT).train, PLAIN_ROWS)]
    assert [labelled(sample, BASE)[0][-12:-10] for sample in judged] == ["A0", "A1", "A2"] * 10


@pytest.mark.parametrize("kind", [{"pairs": True}, {"rating": "label"}])
def test_methods_that_judge_a_whole_row_refuse_it(chats, kind):
    with pytest.raises(UserError, match=r"dataset.train_on is each_reply, but"):
        load(chats, **SPLIT, **kind)
