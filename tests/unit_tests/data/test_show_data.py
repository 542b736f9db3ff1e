"""`meshtune data`, through the command line."""

import json
import re

import pytest
import yaml

from meshtune.cli import main
from tests.unit_tests.data.helpers import TOKENIZER, load, tokens_of, write_jsonl

ROWS = [{"prompt": f"[red]:smile: \x1b[2J {number}", "completion": "y" * (number + 1)} for number in range(5)]


@pytest.fixture
def command(tmp_path):
    TOKENIZER.save_pretrained(tmp_path / "model")  # No weights: the command must not need them.
    (tmp_path / "model" / "config.json").write_text('{"model_type": "llama", "vocab_size": 512}')
    write_jsonl(tmp_path / "a.jsonl", [*ROWS, {"prompt": "x" * 99, "completion": "y"}])
    config = {
        "model": {"pretrained_model_name_or_path": str(tmp_path / "model")},
        "dataset": {"path": str(tmp_path / "a.jsonl"), "max_length": 64},
        "step_scheduler": {"global_batch_size": 2},
    }
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(config))
    return ["data", "--config", str(tmp_path / "job.yaml")]


def test_piped_output_and_dump(command, tmp_path, capsys):
    assert main([*command, "--dump", str(tmp_path / "out" / "rows.jsonl")]) == 0
    shown = capsys.readouterr().out
    dumped = [json.loads(line) for line in (tmp_path / "out" / "rows.jsonl").read_text().splitlines()]

    assert [(row["input_ids"], row["labels"]) for row in dumped] == tokens_of(load(tmp_path / "a.jsonl", limit=5))
    assert "[red]:smile: \\x1b[2J 1<|im_end|>\n<|im_start|>assistant\n⟦yy<|im_end|>⟧" in shown
    assert "\x1b" not in shown
    tokens = sum(len(row["input_ids"]) for row in dumped)
    assert re.search(rf"train: a.jsonl +6 +0 +1 +0 +5 +{tokens} +20\n", shown)
    assert len(re.findall(r"\d+ 1 #+", shown)) == 5
    assert "Steps per epoch: 3, at 2 samples per step." in shown


def test_a_validation_sample_is_shown(command, tmp_path, capsys):
    path = write_jsonl(tmp_path / "b.jsonl", [{"prompt": "Why?", "completion": "So."}])
    assert main([*command, f"validation_dataset.path={path}", "dataset.system=Be brief."]) == 0
    assert re.search(r"Validation: b.jsonl:1: .*Be brief.*⟦So.<\|im_end\|>⟧", capsys.readouterr().out, re.DOTALL)


def test_a_terminal_gets_colour(command, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    main(command)
    assert "\x1b[1;32myy<|im_end|>\x1b[0m" in capsys.readouterr().out


def test_the_dump_does_not_replace_the_dataset(command, tmp_path, capsys):
    before = (tmp_path / "a.jsonl").read_text()
    with pytest.raises(SystemExit) as stopped:
        main([*command, "--dump", str(tmp_path / "a.jsonl")])
    assert stopped.value.code == 2
    assert "would overwrite the dataset" in capsys.readouterr().err
    assert (tmp_path / "a.jsonl").read_text() == before


def test_pairs_are_shown_counted_and_dumped(command, tmp_path, capsys):
    pairs = [{"prompt": f"Is it {number}?", "chosen": "Yes", "rejected": "No"} for number in range(5)]
    path, dump = write_jsonl(tmp_path / "b.jsonl", pairs), tmp_path / "dump.jsonl"
    keys = ["method.name=dpo", f"dataset.path={path}", "dataset.validation_share=0.2", "seed=0"]
    assert main([*command, *keys, "--dump", str(dump)]) == 0
    shown = capsys.readouterr().out

    for role in ("\n", "Validation: "):
        halves = rf"{role}(b.jsonl:\d), chosen: [^⟦]*⟦Yes<.im_end.>⟧\s+{role}\1, rejected: [^⟦]*⟦No<.im_end.>⟧"
        assert re.search(halves, shown)
    assert re.search(r"broken +pairs .*\ntrain: b.jsonl +5 +0 +0 +0 +4 ", shown)
    assert "Steps per epoch: 2, at 2 pairs per step." in shown
    assert tokens_of(load(dump, pairs=True)) == tokens_of(load(path, pairs=True, validation_share=0.2))
