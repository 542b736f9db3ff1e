"""The cache never changes a result, and no accident corrupts it."""

import os
import random
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from meshtune.components.data.tokenizing import cache, prepare
from meshtune.components.data.tokenizing.cache import cache_root, cached
from meshtune.components.errors import UserError
from tests.tokenizers import CHAT_TEMPLATE, chat_tokenizer
from tests.unit_tests.data.helpers import load, tokens_of, write_jsonl

ROWS = [{"prompt": "Hello world", "completion": "one"}, {"prompt": "Hello", "completion": "two and more"}]


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHTUNE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def path(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", ROWS)


def with_one_more_token():
    tokenizer = chat_tokenizer()
    tokenizer.add_tokens(["Hello world"])
    return tokenizer


def with_another_template():
    tokenizer = chat_tokenizer()
    tokenizer.chat_template = "{{ bos_token }}" + CHAT_TEMPLATE
    return tokenizer


@pytest.mark.parametrize(
    "keys",
    [
        {"tokenizer": with_one_more_token()},
        {"tokenizer": with_another_template()},
        {"chat_template": "none"},
        {"limit": 1},
        {"max_length": 15},
        {"system": "Be brief."},
        {"train_on": "all"},
    ],
)
def test_a_change_gives_what_an_empty_cache_gives(path, monkeypatch, keys):
    before = tokens_of(load(path))
    after = tokens_of(load(path, **keys))
    monkeypatch.setenv("MESHTUNE_CACHE", str(path.parent / "other"))
    assert after == tokens_of(load(path, **keys)) != before


@pytest.mark.parametrize(("edited", "old", "new"), [("a.jsonl", "one", "two"), ("t.jinja", "Hi", "Ho")])
def test_an_edit_is_seen_though_size_and_time_are_the_same(path, edited, old, new):
    template, file = path.with_name("t.jinja"), path.with_name(edited)
    template.write_text("Hi" + CHAT_TEMPLATE)
    before, stat = tokens_of(load(path, chat_template=str(template))), file.stat()
    file.write_text(file.read_text().replace(old, new))
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert tokens_of(load(path, chat_template=str(template))) != before


def test_pairs_and_single_replies_of_one_file_are_cached_apart(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"instruction": "Hi", "output": "a", "chosen": "b", "rejected": "c"}])
    assert [len(tokens_of(load(path, pairs=pairs))) for pairs in (False, True, False)] == [1, 2, 1]


def test_the_key_covers_the_code_of_every_subfolder(tmp_path, monkeypatch):
    code = shutil.copytree(Path(cache.__file__).parents[1], tmp_path / "data", ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr(cache, "__file__", str(code / "tokenizing" / "cache.py"))
    monkeypatch.setattr(cache, "_code_version", cache._code_version.__wrapped__)
    edited, builds = [code / "corpus.py", *code.glob("*/__init__.py")], []
    for file in edited:
        file.write_text("# A fix.")
        for _ in range(2):
            cached("key", lambda folder: builds.append((folder / "result").write_text("")), read)
    assert len(builds) == len(edited) >= 5


def test_a_second_run_tokenises_nothing_and_warns_again(path, monkeypatch, caplog):
    first = tokens_of(load(path, max_length=14))
    monkeypatch.delattr(prepare, "Labeller")
    used = chat_tokenizer()
    used(["a", "b c"], padding=True, truncation=True, max_length=2)
    assert tokens_of(load(path, max_length=14, tokenizer=used, shuffle=False, seed=5)) == first
    assert caplog.text.count("rows are cut") == 2


@pytest.mark.parametrize("name", ["samples.arrow", "index.arrow", "summary.json"])
def test_a_damaged_cache_is_rebuilt(path, name):
    expected = tokens_of(load(path))
    (file,) = cache_root().rglob(name)
    file.write_bytes(file.read_bytes()[:40])
    assert tokens_of(load(path)) == expected


@pytest.mark.parametrize("name", ["samples.arrow", "index.arrow", "summary.json", "checksums"])
def test_any_changed_byte_of_the_cache_is_noticed(path, caplog, name):
    expected = tokens_of(load(path))
    (file,) = cache_root().rglob(name)
    whole = file.read_bytes()
    for place in random.Random(0).sample(range(len(whole)), 5):
        file.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        assert tokens_of(load(path)) == expected
    assert caplog.text.count("are damaged, and are built again") == 5


def read(folder):
    return (folder / "result").read_text()


def test_a_builder_that_dies_leaves_neither_a_lock_nor_half_a_result():
    script = (
        "import os; from meshtune.components.data.tokenizing.cache import cached;"
        "die = lambda folder: ((folder / 'result').write_text('half'), os._exit(9));"
        "cached('key', die, lambda folder: (folder / 'result').read_text())"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 9
    assert cached("key", lambda folder: (folder / "result").write_text("whole"), read) == "whole"
    assert not list(cache_root().rglob("*.partial"))


def test_of_several_at_once_one_builds_and_the_others_wait():
    missed, builds = threading.Semaphore(0), []

    def read_or_report(folder):
        try:
            return read(folder)
        except OSError:
            missed.release()
            raise

    def build(folder):
        builds.append(folder)
        for _ in range(4):  # Its own two looks, and one by each of the others.
            assert missed.acquire(timeout=60)
        (folder / "result").write_text("whole")

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: cached("key", build, read_or_report), range(3))) == ["whole"] * 3
    assert len(builds) == 1


def test_a_file_that_changes_during_the_build_is_not_cached(path, monkeypatch):
    class EditsTheFile(prepare.Labeller):
        def finish(self, drafts):
            write_jsonl(path, ROWS[:1])
            return super().finish(drafts)

    monkeypatch.setattr(prepare, "Labeller", EditsTheFile)
    with pytest.raises(UserError, match="changed while it was being read"):
        load(path)
    assert not list(cache_root().rglob("*.arrow"))


def test_where_the_cache_is(path, monkeypatch):
    monkeypatch.setenv("MESHTUNE_CACHE", str(path))
    with pytest.raises(UserError, match="Set MESHTUNE_CACHE to a writable folder"):
        load(path)
    monkeypatch.delenv("MESHTUNE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(path.parent))
    assert cache_root() == path.parent / "meshtune"
