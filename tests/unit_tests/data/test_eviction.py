"""The cache keeps to its size, and never takes data from under a run."""

import gc
import os

import pytest

from meshtune.cli import main
from meshtune.components.data.tokenizing.eviction import entries, size_gib
from meshtune.components.errors import UserError
from tests.unit_tests.data.helpers import load, tokens_of, write_jsonl


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHTUNE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def prepare(root, word):
    """The corpus, and its folder in the cache."""
    before = entries(root)
    corpus = load(write_jsonl(root.parent / f"{word}.jsonl", [{"prompt": word, "completion": "one"}]))
    return corpus, next((folder for folder in entries(root) if folder not in before), None)


def test_the_dataset_that_was_used_longest_ago_goes_unless_it_is_in_use(root, monkeypatch):
    running, in_use = prepare(root, "a")
    used_again, oldest = (prepare(root, word)[1] for word in "bc")
    for age, folder in enumerate((in_use, used_again, oldest)):
        os.utime(folder, (age, age))
    assert prepare(root, "b")[1] is None
    gc.collect()
    monkeypatch.setenv("MESHTUNE_CACHE_GIB", str(3.5 * size_gib(oldest)))

    newest = prepare(root, "d")[1]

    assert set(entries(root)) == {in_use, used_again, newest}
    assert tokens_of(running) == tokens_of(prepare(root, "a")[0])


def test_clearing_spares_what_a_run_is_using(root, capsys):
    running, in_use = prepare(root, "a")
    prepare(root, "b")
    (root / "images").mkdir()
    gc.collect()
    assert main(["cache", "--clear"]) == 0
    assert entries(root) == [in_use] and (root / "images").exists() and "Kept 1 " in capsys.readouterr().out

    del running
    gc.collect()
    assert main(["cache", "--clear"]) == 0
    assert not entries(root) and not (root / "images").exists()


def test_a_limit_that_is_no_number_is_refused(root, monkeypatch):
    monkeypatch.setenv("MESHTUNE_CACHE_GIB", "5GB")
    with pytest.raises(UserError, match="MESHTUNE_CACHE_GIB is '5GB'"):
        prepare(root, "a")
