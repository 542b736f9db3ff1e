"""Each format gives the tokens of the chat or document that it stands for."""

import json
import re
from pathlib import Path

import pytest

from meshtune.components.data.formats.builtin import FORMATS, ONLY_BY_NAME
from meshtune.components.errors import UserError
from tests.tokenizers import CHAT_TEMPLATE, plain_tokenizer
from tests.unit_tests.data.helpers import (
    TOKENIZER,
    assistant,
    load,
    replies_of,
    system,
    texts_of,
    tokens_of,
    user,
    write_jsonl,
)


@pytest.fixture
def rows(tmp_path):
    return lambda *rows, **keys: load(write_jsonl(tmp_path / "rows.jsonl", rows), **keys)


def chat_text(*turns):
    return TOKENIZER.apply_chat_template(list(turns), tokenize=False)


def sharegpt(*turns):
    return [{"from": role, "value": value} for role, value in turns]


DIALOGUE = [system("Be brief."), user("One?"), assistant("1"), user("Two?"), assistant("2")]
EXCHANGES = [("human", "One?"), ("gpt", "1"), ("human", "Two?"), ("gpt", "2")]
PARTS = [{"type": "text", "text": "Tw"}, {"type": "text", "text": "o?"}]


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("messages", {"messages": DIALOGUE, "prompt": "One?", "text": "flattened"}),
        ("messages", {"messages": [*DIALOGUE[:3], user(PARTS), DIALOGUE[4]]}),
        ("messages", {"Messages ": json.dumps(DIALOGUE)}),
        ("sharegpt", {"conversations": sharegpt(("system", "Be brief."), *EXCHANGES)}),
        ("messages", {"messages": sharegpt(*EXCHANGES), "system": "Be brief."}),
        ("sharegpt", {"conversations": sharegpt(*EXCHANGES), "system": "Be brief."}),
        (
            "alpaca",
            {"instruction": "Two?", "input": "", "output": 2, "system": "Be brief.", "history": [["One?", "1"]]},
        ),
    ],
)
def test_one_dialogue_in_every_format(rows, caplog, name, row):
    corpus = rows(row)
    assert texts_of(corpus) == [chat_text(*DIALOGUE)]
    assert replies_of(corpus) == [["1<|im_end|>", "2<|im_end|>"]]
    assert f"format {name} (detected)" in caplog.text
    assert corpus.chat_template == CHAT_TEMPLATE
    assert corpus.stop_token_ids == (TOKENIZER.convert_tokens_to_ids("<|im_end|>"),)


@pytest.mark.parametrize("name", [name for name in FORMATS if name not in ONLY_BY_NAME])
def test_the_manual_has_a_working_example_of_each_format(rows, name):
    manual = (Path(__file__).parents[3] / "docs" / "data.md").read_text(encoding="utf-8")
    example = re.search(rf"\*\*`{name}`\*\*.*?```json(.*?)```", manual, re.DOTALL)[1]
    assert rows(json.loads(example)).train[0].store.summary.format == name


def test_replies_in_a_prompt_or_with_weight_0_are_context(rows):
    weighted = rows({"messages": [user("One?"), assistant("1", weight=0), *DIALOGUE[3:]]}, system="Be brief.")
    listed = rows({"prompt": DIALOGUE[:4], "completion": DIALOGUE[4:]})
    assert tokens_of(weighted) == tokens_of(listed)
    assert replies_of(listed) == [["2<|im_end|>"]]


def test_alpaca_input_follows_the_instruction(rows):
    corpus = rows({"instruction": "Add.", "input": "1 2", "output": "3"})
    assert texts_of(corpus) == [chat_text(user("Add.\n\n1 2"), assistant("3"))]


def test_tool_calls_in_every_spelling(rows):
    tool = {"name": "fly", "parameters": {"type": "object"}}

    def openai(arguments):
        call = {"type": "function", "function": {"name": "fly", "arguments": arguments}}
        turns = [user("Up"), assistant(None, tool_calls=[call]), {"role": "tool", "content": "ok"}, assistant("Done")]
        return {"messages": turns, "tools": [{"type": "function", "function": tool}]}

    called = json.dumps({"name": "fly", "arguments": {"height": 5}})
    turns = sharegpt(("human", "Up"), ("function_call", called), ("observation", "ok"), ("gpt", "Done"))
    mixed = rows(openai({"height": 5}), openai('{"height":5}'), openai({"height": "high", "fast": True}))
    as_dict, as_text, _ = tokens_of(mixed)

    assert as_dict == as_text == tokens_of(rows({"conversations": turns, "tools": json.dumps([tool])}))[0]
    assert replies_of(mixed)[0] == [f"<call>{called}</call><|im_end|>", "Done<|im_end|>"]
    assert '{"height": "high", "fast": true}' in texts_of(mixed)[2]


def test_squad_nested_and_flat(rows, tmp_path):
    questions = [{"question": "Who?", "answers": [{"text": "Ann"}]}, {"question": "Why?", "answers": []}]
    nested = {"version": "2", "data": [{"title": "T", "paragraphs": [{"context": "Ann sang.", "qas": questions}]}]}
    flat = [
        {"context": "Ann sang.", "question": "Who?", "answers": {"text": ["Ann"], "answer_start": [0]}},
        {"context": "Ann sang.", "question": "Why?", "answers": {"text": [], "answer_start": []}},
    ]
    expected = rows(*flat)
    assert texts_of(expected)[0] == chat_text(user("Context: Ann sang.\nQuestion: Who?\nAnswer:"), assistant("Ann"))
    assert replies_of(expected)[1] == ["unanswerable<|im_end|>"]
    path = tmp_path / "squad.json"
    for indent, sort_keys in ((None, False), (2, True)):
        path.write_text(json.dumps(nested, indent=indent, sort_keys=sort_keys))
        assert tokens_of(load(path)) == tokens_of(expected)
    reworded = load(path, prompt="{title}: {question}", completion="{answer}!")
    assert texts_of(reworded)[0] == chat_text(user("T: Who?"), assistant("Ann!"))


@pytest.mark.parametrize("label", [1, "1"])
def test_hellaswag_trains_the_right_ending(rows, label):
    tokenizer = plain_tokenizer()
    corpus = rows({"ctx": "A cat", "endings": ["barks.", "purrs."], "label": label}, tokenizer=tokenizer)
    assert texts_of(corpus, tokenizer) == ["A cat purrs.<|eos|>"]
    assert replies_of(corpus, tokenizer) == [[" purrs.<|eos|>"]]


def test_without_a_chat_template_the_parts_are_joined_and_eos_is_labelled_though_it_pads(rows):
    tokenizer = plain_tokenizer(adds_bos=True)
    corpus = rows({"q": "1+1", "a": "two"}, system="Add.", prompt="{q} =", completion=" {a}", tokenizer=tokenizer)
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    assert texts_of(corpus, tokenizer) == ["<|bos|>Add.\n\n1+1 = two<|eos|>"]
    assert replies_of(corpus, tokenizer) == [[" two<|eos|>"]]
    assert (corpus.chat_template, corpus.stop_token_ids) == (None, (tokenizer.eos_token_id,))


def test_the_chat_template_may_be_a_file_or_switched_off(rows, tmp_path):
    row, template = {"prompt": "a", "completion": "b"}, tmp_path / "plain.jinja"
    template.write_text("{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}")
    assert texts_of(rows(row, chat_template=str(template))) == ["a<|eos|>b<|eos|>"]
    assert texts_of(rows(row, chat_template="none")) == ["ab<|eos|>"]


def test_text_is_labelled_in_full_with_one_bos_and_one_eos(rows):
    tokenizer = plain_tokenizer(adds_bos=True)
    bare, rendered = tokens_of(rows({"text": "Hello"}, {"text": "<|bos|>Hello<|eos|>"}, tokenizer=tokenizer))
    ids = [*tokenizer("Hello")["input_ids"], tokenizer.eos_token_id]
    assert bare == rendered == (ids, ids)


def test_special_tokens_in_documents_can_stay_text(rows):
    ((ids, _),) = tokens_of(rows({"body": "a<|eos|>b"}, text="{body}", parse_special_tokens=False))
    assert TOKENIZER.decode(ids) == "a<|eos|>b<|eos|>"
    assert ids.count(TOKENIZER.eos_token_id) == 1


def test_tokenized_rows_need_no_tokenizer(rows):
    corpus = rows(
        {"input_ids": [1, 2, 3]},
        {"input_ids": [1, 2, 3], "labels": [-100, 7, 3]},
        {"input_ids": [1, 2], "labels": [-100, -100]},
        {"input_ids": [0, 4, 5], "attention_mask": [0, 1, 1]},
        tokenizer=None,
    )
    expected = [([1, 2, 3], [1, 2, 3]), ([1, 2, 3], [-100, 7, 3]), ([1, 2], [-100, -100]), ([4, 5], [4, 5])]
    assert tokens_of(corpus) == expected


def test_templates_evaluate_neither_fields_nor_cells(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text('{"a.real": "{b} {{ 1 + 1 }}", "a": 1, "B": 1.50, "c": {"d": [true, null]}}')
    corpus = load(path, prompt="{a.real}", completion='{{"b": {b}}} {c}')
    assert texts_of(corpus) == [chat_text(user("{b} {{ 1 + 1 }}"), assistant('{"b": 1.50} {"d": [true, null]}'))]


def test_columns_that_are_not_trained_on_are_named(rows, caplog):
    rows({"text": "My card", "category": "card"})
    assert "columns that are not used: 'category'. To train on replies, set dataset.prompt" in caplog.text


@pytest.mark.parametrize(
    ("good", "bad", "cause"),
    [
        ({"messages": DIALOGUE}, {"messages": [{"role": "narrator", "content": "x"}]}, "turn 1: the role 'narrator'"),
        ({"messages": DIALOGUE}, {"messages": [user("a"), assistant(" ")]}, "turn 2: the assistant's reply is empty"),
        ({"messages": DIALOGUE}, {"messages": [user("a")]}, "the chat has no assistant turn"),
        ({"messages": DIALOGUE}, {"messages": [user([{"type": "video"}])]}, "turn 1: only text"),
        ({"messages": DIALOGUE}, {"messages": [assistant("a", weight=0.5)]}, "turn 1: 'weight' must be 0 or 1"),
        ({"messages": DIALOGUE}, {"text": "a"}, "the row has no column 'messages', only 'text'"),
        ({"conversations": sharegpt(*EXCHANGES)}, {"conversations": sharegpt(("elf", "a"))}, "turn 1: the role 'elf'"),
        ({"instruction": "a", "output": "b"}, {"instruction": "a", "output": ""}, "the column 'output' is empty"),
        ({"text": "a"}, {"text": None}, "the column 'text' is empty"),
        ({"text": "a"}, {"text": "half an emoji \ud83d"}, "the text is not valid Unicode"),
        ({"text": "a"}, ["a"], "a row must be an object"),
        ({"input_ids": [1, 2]}, {"input_ids": [1, 1000]}, "the token id 1000 is outside the model's vocabulary"),
        ({"input_ids": [1, 2]}, {"input_ids": [1, 2], "labels": [1, -1]}, "the label -1 is outside"),
        ({"input_ids": [1, 2]}, {"input_ids": [1, 2], "labels": [1]}, "there are 2 input_ids, but 1 labels"),
        ({"input_ids": [1, 2]}, {"input_ids": [1, 2.5]}, "the column 'input_ids' must be a list of token ids"),
    ],
)
def test_a_broken_row_stops_the_run_or_is_skipped_and_counted(rows, caplog, good, bad, cause):
    with pytest.raises(UserError, match=f"^rows.jsonl:2: {cause}"):
        rows(good, bad, good)
    assert len(tokens_of(rows(good, bad, good, skip_broken_rows=True))) == 2
    assert f"1 of 3 rows are broken, and skipped. First: rows.jsonl:2: {cause}" in caplog.text


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        ({"q": "a", "a": "b"}, {}, "no format fits. The columns are: 'q', 'a'.*\n  dataset:\n    prompt: \"{q}\""),
        ({"text": "a"}, {"format": "alpaca"}, "format alpaca needs the columns 'instruction', 'output'"),
        ({"question": "a"}, {"text": "{qestion}"}, "dataset.text names the column 'qestion'.*Did you mean 'question'"),
        ({"q": "a"}, {"text": '{"k": {q}}'}, "dataset.text: a brace .* has no partner"),
        ({"q": "a"}, {"text": "q"}, 'For the column, write "{q}"'),
        ({"text": "a"}, {"system": "Hi"}, "dataset.system is set, but rows.jsonl:1 is text data"),
        ({"text": "a"}, {"tokenizer": None}, "Set model.tokenizer"),
        ({"text": "Hello"}, {"vocab_size": 10}, "rows.jsonl:1: the token id .* vocabulary of 10"),
        ({"messages": DIALOGUE}, {"tokenizer": plain_tokenizer()}, "Set dataset.chat_template"),
        ({"messages": DIALOGUE}, {"chat_template": "gone.jinja"}, "neither Jinja nor a readable file"),
        ({"input_ids": [1, 2], "labels": [1, -100]}, {}, "has no token to train on"),
    ],
)
def test_a_config_that_does_not_suit_the_data_names_the_fix(rows, row, keys, message):
    with pytest.raises(UserError, match=message):
        rows(row, **keys)
