"""Validation data is read as the training data is, unless it says otherwise."""

import pytest
import yaml

from meshtune.components.config.loader import load_config, to_yaml
from meshtune.components.data.corpus import load_corpus
from meshtune.components.errors import UserError
from tests.unit_tests.data.helpers import TOKENIZER, assistant, samples_of, system, user, write_jsonl

TICKETS = {"path": "tickets.jsonl", "system": "Sort.", "prompt": "Q: {text}", "completion": "{kind}"}


def chat(*turns):
    return TOKENIZER.apply_chat_template(list(turns), tokenize=False)


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("tickets", "test"):
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": name, "kind": "card"}])
    write_jsonl(tmp_path / "chats.jsonl", [{"messages": [user("Hi"), assistant("Hello")]}])
    write_jsonl(tmp_path / "documents.jsonl", [{"text": "A page."}])
    write_jsonl(tmp_path / "renamed.jsonl", [{"text": "test", "category": "card"}])


@pytest.fixture
def config(tmp_path):
    def load(dataset, validation, *overrides):
        keys = {"model": {"pretrained_model_name_or_path": "a/b"}, "dataset": dataset, "validation_dataset": validation}
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(keys))
        first = load_config(tmp_path / "job.yaml", overrides)
        (tmp_path / "saved.yaml").write_text(to_yaml(first))
        assert load_config(tmp_path / "saved.yaml") == first
        return first

    return load


def validation_text(config):
    sections = config.datasets, config.validation_datasets, config.packed_sequence
    (sample,) = samples_of(load_corpus(*sections, tokenizer=TOKENIZER, vocab_size=1000, seed=0).validation)
    return TOKENIZER.decode(sample.input_ids)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, chat(system("Sort."), user("Q: test"), assistant("card"))),
        ({"prompt": "{text}?"}, chat(system("Sort."), user("test?"), assistant("card"))),
        ({"system": None}, chat(user("Q: test"), assistant("card"))),
        ({"text": "{kind}"}, "card<|eos|>"),
        ({"format": "text"}, "test<|eos|>"),
        ({"path": "chats.jsonl", "format": "messages"}, chat(system("Sort."), user("Hi"), assistant("Hello"))),
    ],
)
def test_each_key_is_inherited_or_overridden(config, caplog, keys, expected):
    assert validation_text(config(TICKETS, {"path": "test.jsonl", **keys})) == expected
    assert "does not fit" not in caplog.text


def test_keys_on_how_to_read_are_inherited_and_those_on_what_to_read_are_not(config):
    how = {"max_length": 9, "train_on": "last_reply", "encoding": "cp1250", "chat_template_kwargs": {"a": 1}}
    what = {"name": "main", "revision": "v1", "split": "train", "limit": 5, "shuffle": False}
    train = {"path": "me/mine", **how, **what}
    other, same = config(train, [{"path": "b.csv"}, {"path": "me/mine"}], "dataset.max_length=7").validation_datasets

    assert other.model_dump(exclude_defaults=True) == {"path": "b.csv", **how, "max_length": 7}
    assert same == other.model_copy(update={"path": "me/mine", "name": "main", "revision": "v1"})


@pytest.mark.parametrize("order", [1, -1])
def test_of_a_mix_the_dataset_with_the_same_columns_counts(config, order):
    mix = [{"path": "chats.jsonl"}, TICKETS][::order]
    expected = chat(system("Sort."), user("Q: test"), assistant("card"))
    assert validation_text(config(mix, {"path": "test.jsonl"})) == expected
    assert validation_text(config(mix, {"path": "chats.jsonl"})) == chat(user("Hi"), assistant("Hello"))


@pytest.mark.parametrize(
    ("name", "expected"),
    [("chats.jsonl", chat(system("Sort."), user("Hi"), assistant("Hello"))), ("documents.jsonl", "A page.<|eos|>")],
)
def test_a_file_in_a_format_of_its_own_is_read_with_a_warning(config, caplog, name, expected):
    assert validation_text(config(TICKETS, {"path": name})) == expected
    assert f"{name} does not fit dataset.prompt, dataset.completion" in caplog.text


def test_a_renamed_column_does_not_turn_the_rows_into_documents(config):
    with pytest.raises(UserError, match=r"validation_dataset.completion names the column 'kind', which is not there"):
        validation_text(config(TICKETS, {"path": "renamed.jsonl"}))


def test_each_of_automodels_datasets_stands_alone(config):
    target = "nemo_automodel.components.datasets.llm.chat_dataset.ChatDataset"
    train = {"_target_": target, "path_or_dataset_id": "a.jsonl", "mask_history": True}
    loaded = config(train, {"_target_": target, "path_or_dataset_id": "b.jsonl"})
    assert (loaded.dataset.train_on, loaded.validation_dataset.train_on) == ("last_reply", "replies")


def test_a_target_gets_the_keys_on_files_that_it_is_given_and_no_inherited_one(config):
    own = {"_target_": "my.rows", "encoding": "mine", "revision": 3}
    assert config(own, None).dataset.target_arguments == {"encoding": "mine", "revision": 3}
    inheriting = config({"path": "a.csv", "encoding": "cp1250"}, {"_target_": "my.rows"})
    assert inheriting.validation_dataset.target_arguments == {}
