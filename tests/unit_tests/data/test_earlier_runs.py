"""A run of an earlier version goes on, unless a correction has changed its tokens. Then the message says so."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import ByT5Tokenizer

from meshtune.components.errors import UserError
from tests.harness import Job
from tests.unit_tests.data.helpers import assistant, load_mix, user, write_jsonl

TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.role }}: {{ m.reasoning_content }}{{ m.content }}"
    "{{ m.tool_calls | tojson if m.tool_calls }}{{ eos_token }}{% endfor %}"
)


def test_data_that_was_read_rightly_keeps_its_fingerprint(tmp_path):
    call = {"id": "1", "function": {"name": "look", "arguments": '{"at": 1.50}'}}
    turns = [user("Go"), assistant("", tool_calls=[call]), {"role": "tool", "content": {"text": "a"}, "name": "look"}]
    chat = {"messages": [*turns, assistant("No", weight=0), user("?"), assistant("Yes", reasoning="Hm")]}
    shared = {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Ho"}], "system": "Be."}
    (tmp_path / "b.csv").write_bytes("Export\n\nq;a;label\nGröße?;007;0\n".encode("cp1252"))
    train = [
        {
            "path": write_jsonl(tmp_path / "a.jsonl", [chat | {"tools": [{"name": "look"}]}] * 3),
            "validation_share": 0.3,
        },
        {"path": tmp_path / "b.csv", "prompt": "{q}", "completion": "{a}"},
        {"path": write_jsonl(tmp_path / "c.jsonl", [shared])},
        {"path": write_jsonl(tmp_path / "d.jsonl", [{"instruction": "Add", "input": 1, "output": {"sum": 1}}])},
        {"path": write_jsonl(tmp_path / "e.jsonl", [{"text": "A page." * 9}]), "max_length": 16},
    ]
    tokenizer = ByT5Tokenizer(extra_ids=0)
    tokenizer.chat_template = TEMPLATE
    corpus = load_mix(train, tokenizer=tokenizer)
    # As version 0.1.0 computes them.
    assert (corpus.fingerprint[:16], corpus.validation_fingerprint[:16]) == ("8c5d8823ec5c6dba", "fe1bbde719294376")


@pytest.fixture
def stopped(tmp_path, monkeypatch):
    job = Job(shutil.copytree(Path(__file__).parents[1] / "checkpoint/format_1", tmp_path / "job"), [], batch_size=2)
    monkeypatch.chdir(job.folder)
    return job


def test_other_training_tokens_are_refused_with_a_way_on(stopped):
    path = stopped.folder / "rows.jsonl"
    rows = list(map(json.loads, path.read_text().splitlines()))
    # The earlier version ignored this column, so its checkpoint is also that of these rows.
    write_jsonl(path, [row | {"completion_mask": [0, 0] + [1] * (len(row["input_ids"]) - 2)} for row in rows])
    with pytest.raises(UserError, match=r"this version corrects how they are read.*`meshtune export \S+step_2 -o"):
        stopped.run()
    stopped.run("dataset.ignore_columns=[completion_mask]")
    assert len(stopped.metrics()) > 2


def test_other_validation_tokens_are_a_warning(stopped, caplog):
    stopped.run("validation_dataset.path=rows.jsonl")
    assert "The earlier val_loss is not comparable" in caplog.text
