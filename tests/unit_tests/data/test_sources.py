"""What `path`, `name` and `split` find."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import datasets
import numpy as np
import pytest

from meshtune.components.data.batching.global_batch import GlobalBatches
from meshtune.components.errors import UserError
from tests.unit_tests.data.helpers import load, load_mix, samples_of, texts_of, tokens_of, write_jsonl

MEGATRON = Path(__file__).with_name("megatron_files")
CARD = """---
configs:
- config_name: sheets
  data_files: [{split: train, path: a.csv}, {split: test, path: b.csv}]
- config_name: other
  data_files: [{split: train, path: b.csv}]
---
"""


@pytest.fixture(autouse=True)
def _private_datasets_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


def words(path, **keys):
    return [text.removesuffix("<|eos|>") for text in texts_of(load(path, **keys))]


def write_files(folder, *names):
    for name in names:
        write_jsonl(folder / name, [{"text": name}])


def test_globs_and_folders_are_read_in_order_of_name(tmp_path):
    write_files(tmp_path, "b.jsonl", "a [1].jsonl", "more/c.json", ".hidden/d.jsonl", "LICENSE.txt")
    assert words(tmp_path / "a [1].jsonl") == ["a [1].jsonl"]
    assert words(tmp_path / "*.jsonl") == ["a [1].jsonl", "b.jsonl"]
    assert words(tmp_path) == ["a [1].jsonl", "b.jsonl", "more/c.json"]
    assert samples_of(load(tmp_path).train)[2].origin == "more/c.json:1"


def test_a_folder_does_not_train_on_its_test_files(tmp_path, caplog):
    write_files(tmp_path, "train-0.jsonl", "latest.jsonl", "my_test.jsonl", "dev/a.jsonl")
    assert words(tmp_path) == ["latest.jsonl", "train-0.jsonl"]
    assert "not 2 others (dev/a.jsonl, my_test.jsonl)" in caplog.text
    assert words(tmp_path, split="test") == ["my_test.jsonl"]
    validation = load_mix([{"path": tmp_path}], [{"path": tmp_path}]).validation
    assert [sample.origin for sample in samples_of(validation)] == ["a.jsonl:1"]


def test_save_to_disk_folders(tmp_path):
    train, test = (datasets.Dataset.from_dict({"text": texts}) for texts in (["a", "b"], ["c"]))
    train.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path / "both")
    assert words(tmp_path / "one") == words(tmp_path / "both") == ["a", "b"]
    assert words(tmp_path / "both", split="test") == ["c"]
    with pytest.raises(UserError, match=r"validation_dataset.split: .* has no split 'validation'. Choose from: test"):
        load_mix([{"path": tmp_path / "one"}], [{"path": tmp_path / "both"}])


def test_a_hub_dataset_with_name_and_split(tmp_path):
    """A folder with a dataset card goes through the same code as a hub id."""
    (tmp_path / "README.md").write_text(CARD)
    (tmp_path / "a.csv").write_text("text\n007\n1.50\n")
    (tmp_path / "b.csv").write_text("text\nNA\n")

    assert words(tmp_path, name="sheets") == ["007", "1.50"]
    assert words(tmp_path, name="sheets", split="test") == ["NA"]
    assert words(tmp_path, name="other") == ["NA"]
    with pytest.raises(UserError, match=r"did not load as a hub dataset.*sheets"):
        load(tmp_path, name="sheet")


def test_a_hub_dataset_in_parquet_with_a_slice(tmp_path):
    (tmp_path / "README.md").write_text("---\nconfigs: [{config_name: default, data_files: a.parquet}]\n---\n")
    datasets.Dataset.from_dict({"text": ["x", "y", "z"]}).to_parquet(tmp_path / "a.parquet")
    assert words(tmp_path) == ["x", "y", "z"]
    assert words(tmp_path, split="train[1:]") == ["y", "z"]


def test_an_id_that_is_no_file_is_asked_of_the_hub(monkeypatch):
    def no_such_dataset(location, name):
        raise FileNotFoundError(f"nothing at {location} {name}")

    monkeypatch.setattr(datasets, "load_dataset_builder", no_such_dataset)
    with pytest.raises(UserError, match=r"is no local file or folder, and did not load .* nothing at me/mine small"):
        load("me/mine", name="small")


def test_a_revision_reaches_the_hub_and_the_cache(tmp_path, monkeypatch):
    for revision in ("v1", "v2"):
        (tmp_path / revision).mkdir()
        (tmp_path / revision / "README.md").write_text(
            "---\nconfigs: [{config_name: default, data_files: a.parquet}]\n---\n"
        )
        datasets.Dataset.from_dict({"text": [revision]}).to_parquet(tmp_path / revision / "a.parquet")

    def from_the_folder(load):
        return lambda location, name, revision, **keys: load(str(tmp_path / revision), name, **keys)

    for function in ("load_dataset_builder", "load_dataset"):
        monkeypatch.setattr(datasets, function, from_the_folder(getattr(datasets, function)))
    assert [words("me/mine", revision=revision) for revision in ("v1", "v2")] == [["v1"], ["v2"]]


def test_local_files_need_no_datasets_library(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    write_files(tmp_path, "a.jsonl")
    assert words(tmp_path) == ["a.jsonl"]


@pytest.mark.parametrize(
    "name", ["x" * 300, "x" * 300 + "/a.csv", "a/" * 3000 + "a.csv", "~nobody-here/a.csv", "a\0.csv"]
)
def test_impossible_paths(name):
    with pytest.raises(UserError, match=r"^dataset.path: .{,400}$"):
        load(name)


@pytest.mark.parametrize(("closed", "name"), [("in", "in/a.jsonl"), ("in", "in"), ("in", "."), ("in/a.jsonl", "in")])
def test_data_that_the_user_cannot_open(closed, name):
    with tempfile.TemporaryDirectory() as temporary:
        folder, user = Path(temporary), os.geteuid()
        write_files(folder, "b.jsonl", "in/a.jsonl")
        folder.chmod(0o755)
        (folder / closed).chmod(0)
        os.seteuid(user or 65534)  # Root may open anything.
        try:
            with pytest.raises(UserError, match=r"^dataset.path: .*/in.* cannot be read: Permission denied"):
                load(folder / name)
        finally:
            os.seteuid(user)
            (folder / closed).chmod(0o700)


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("trian.jsonl", {}, "no file matches .*trian.jsonl. Did you mean .*train.jsonl"),
        ("notes.docx", {}, "notes.docx is not a kind of file that is read"),
        ("train.jsonl", {"split": "test"}, "dataset.split applies to hub datasets and folders"),
        ("train.jsonl", {"name": "small"}, "dataset.name applies to hub datasets and workbooks"),
        ("train.jsonl", {"revision": "v1"}, "dataset.revision applies to hub datasets"),
        ("train.jsonl", {"format": "megatron"}, "is not a .bin and .idx pair"),
    ],
)
def test_wrong_paths(tmp_path, name, keys, message):
    write_files(tmp_path, "train.jsonl", "notes.docx")
    with pytest.raises(UserError, match=message):
        load(tmp_path / name, **keys)


@pytest.mark.parametrize("name", ["uint16", "uint16.bin", "int32.idx", "int32.*"])
def test_megatron_documents_are_joined_and_split(name, caplog):
    corpus = load(MEGATRON / name, tokenizer=None, max_length=20)
    expected = [[5, 6, 7], [8, 9, 10, 11, 12], list(range(100, 120)), list(range(120, 125)), [300, 301]]
    assert tokens_of(corpus) == [(ids, ids) for ids in expected]
    assert "1 of 5 rows are dropped, as they have fewer than two tokens" in caplog.text


def test_megatron_files_can_be_packed_and_limited():
    corpus = load(MEGATRON / "*.idx", tokenizer=None, pack=16, limit=7)
    batches = GlobalBatches(corpus.train, 100, seed=0)
    assert sum(map(len, batches[1])) == 35 + 8
    assert {sample.origin for sample in batches[1]} >= {"int32.bin:5", "uint16.bin:2"}


def test_megatron_faults(tmp_path):
    tokens, index = (Path(shutil.copy(MEGATRON / name, tmp_path)) for name in ("int32.bin", "int32.idx"))
    before = load(index).fingerprint
    (np.fromfile(tokens, "<i4") + 1).tofile(tokens)
    assert load(index).fingerprint != before
    with pytest.raises(UserError, match=r"int32.bin:5: the token id 301 is outside"):
        load(index, vocab_size=300)
    tokens.write_bytes(tokens.read_bytes()[:-4])
    with pytest.raises(UserError, match=r"int32.bin has 140 bytes, but int32.idx describes 144"):
        load(index)
    index.write_bytes(index.read_bytes()[:-4])
    with pytest.raises(UserError, match="not a complete Megatron index"):
        load(index)
    tokens.unlink()
    with pytest.raises(UserError, match=r"int32.bin is missing"):
        load(index)
