"""One chat gives the same tokens and labels in whichever dialect, column and file it is kept."""

import csv
import json
import random

import pytest

from meshtune.components.errors import UserError
from tests.tokenizers import CHAT_TEMPLATE, chat_tokenizer, tokenizer_for
from tests.unit_tests.data.helpers import (
    assistant,
    load,
    replies_of,
    system,
    texts_of,
    tokens_of,
    trl_template,
    user,
    write_jsonl,
)

TOKENIZER = chat_tokenizer()
TOKENIZER.chat_template = TEMPLATE = CHAT_TEMPLATE.replace(
    "{{ turn.content }}",
    "{% if turn.reasoning_content %}<why>{{ turn.reasoning_content }}</why>{% endif %}{{ turn.content }}",
)
GPT_OSS = tokenizer_for(trl_template("gptoss"))
WORDS = ["Hello", " world", "\nnext", "it's", '"so"', "é😀", "{x}", "[1]", "a,b", "None", "\\n", "}\n {", "007"]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"name": "look", "description": "Looks.", "parameters": SCHEMA}


@pytest.fixture
def rows(tmp_path):
    def read(*rows, tokenizer=TOKENIZER, **keys):
        return load(write_jsonl(tmp_path / "rows.jsonl", rows), tokenizer=tokenizer, **keys)

    return read


def generated(seed):
    """A system prompt, and exchanges of (question, calls, their results, reasoning, reply, whether it is trained)."""
    draw = random.Random(seed)

    def text():
        return "".join(draw.choices(WORDS, k=draw.randint(1, 4))).strip()

    def exchange(is_last):
        calls = [{"city": text(), "days": draw.randint(0, 9)} for _ in range(draw.choice([0, 0, 1, 2, 3]))]
        results = [{"found": text()} for _ in calls]
        return text(), calls, results, draw.choice(["", text()]), text(), is_last or draw.random() < 0.6

    count = draw.randint(1, 3)
    return draw.choice(["", text()]), [exchange(index == count - 1) for index in range(count)]


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def spelled(exchanges, asked, called, replied):
    return [
        turn
        for question, calls, results, reasoning, reply, trained in exchanges
        for turn in (asked(question), *(called(calls, results) if calls else ()), replied(reasoning, reply, trained))
    ]


def openai(prompt, exchanges):
    def called(calls, results):
        listed = [{"type": "function", "function": {"name": "look", "arguments": call}} for call in calls]
        return [assistant("", tool_calls=listed), *({"role": "tool", "content": dumps(item)} for item in results)]

    turns = spelled(exchanges, user, called, lambda why, said, on: assistant(said, reasoning_content=why, weight=+on))
    return {"messages": [system(prompt)] * bool(prompt) + turns, "tools": [{"type": "function", "function": TOOL}]}


def one_turn_per_call(role, content, names, flag):
    def write(prompt, exchanges):
        def turn(name, value, **more):
            return {role: names[name], content: value, **more}

        def called(calls, results):
            calls = [turn(2, dumps({"name": "look", "arguments": call})) for call in calls]
            return calls + [turn(3, dumps(item)) for item in results]

        def replied(why, said, on):
            return turn(1, said, reasoning=why, **{flag: on})

        turns = spelled(exchanges, lambda text: turn(0, text), called, replied)
        return {"conversations": turns, "system": prompt, "tools": dumps([TOOL])}

    return write


def with_parts(text, thought, call, result, *, reply="assistant", results_from="user", parts="content"):
    def turns(exchanges):
        def called(calls, results):
            return [
                {"role": reply, parts: list(map(call, calls))},
                {"role": results_from, parts: list(map(result, results))},
            ]

        def replied(why, said, on):
            return {"role": reply, parts: [thought(why)] * bool(why) + [text(said[:1]), text(said[1:])], "train": on}

        return spelled(exchanges, lambda question: {"role": "user", parts: [text(question)]}, called, replied)

    return turns


def anthropic(prompt, exchanges):
    turns = with_parts(
        lambda text: {"type": "text", "text": text},
        lambda why: {"type": "thinking", "thinking": why, "signature": "x"},
        lambda call: {"type": "tool_use", "id": "c1", "name": "look", "input": call},
        lambda item: {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": dumps(item)}]},
    )
    tool = {"name": "look", "description": "Looks.", "input_schema": SCHEMA}
    return {"messages": turns(exchanges), "system": [{"type": "text", "text": prompt}], "tools": [tool]}


def gemini(prompt, exchanges):
    turns = with_parts(
        lambda text: {"text": text},
        lambda why: {"text": why, "thought": True},
        lambda call: {"functionCall": {"name": "look", "args": call}},
        lambda item: {"functionResponse": {"name": "look", "response": item}},
        reply="model",
        parts="parts",
    )
    instruction = {"role": "system", "parts": [{"text": prompt}]}
    return {"contents": turns(exchanges), "systemInstruction": instruction, "tools": [{"functionDeclarations": [TOOL]}]}


def bedrock(prompt, exchanges):
    turns = with_parts(
        lambda text: {"text": text},
        lambda why: {"reasoningContent": {"reasoningText": {"text": why}}},
        lambda call: {"toolUse": {"toolUseId": "c1", "name": "look", "input": call}},
        lambda item: {"toolResult": {"toolUseId": "c1", "content": [{"json": item}]}},
    )
    tool = {"toolSpec": {"name": "look", "description": "Looks.", "inputSchema": {"json": SCHEMA}}}
    return {"messages": turns(exchanges), "system": [{"text": prompt}], "toolConfig": {"tools": [tool]}}


def llama_factory(prompt, exchanges):
    turns = with_parts(
        lambda text: {"type": "text", "value": text},
        lambda why: {"type": "reasoning", "value": why},
        lambda call: {"type": "tool_call", "value": dumps({"name": "look", "arguments": call})},
        lambda item: {"type": "tool_result", "value": dumps(item)},
        results_from="tool",
    )
    opening = [system([{"type": "text", "value": prompt}])] * bool(prompt)
    return {"dialogue": opening + turns(exchanges), "tools": dumps([TOOL])}


DIALECTS = {
    "openai": openai,
    "sharegpt": one_turn_per_call("from", "value", ["human", "gpt", "function_call", "observation"], "training"),
    "ms-swift": one_turn_per_call("role", "content", ["user", "assistant", "tool_call", "tool_response"], "loss"),
    "langchain": one_turn_per_call("type", "content", ["human", "ai", "tool_call", "tool"], "trainable"),
    "anthropic": anthropic,
    "gemini": gemini,
    "bedrock": bedrock,
    "llama-factory": llama_factory,
}


def write_csv(path, rows, spell):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(
            {key: cell if isinstance(cell, str) else spell(cell) for key, cell in row.items()} for row in rows
        )
    return path


def write_frame(path, rows):
    path.write_text(json.dumps({key: {index: row[key] for index, row in enumerate(rows)} for key in rows[0]}))
    return path


FILES = {
    "lines": lambda folder, rows: write_jsonl(folder / "a.jsonl", rows),
    "json cells": lambda folder, rows: write_csv(folder / "a.csv", rows, dumps),
    "python cells": lambda folder, rows: write_csv(folder / "a.csv", rows, repr),
    "pandas": lambda folder, rows: write_frame(folder / "a.json", rows),
}
CHATS = [generated(seed) for seed in range(30)]


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("dialect", DIALECTS)
def test_generated_chats_give_the_same_tokens_and_labels(tmp_path, dialect, file):
    plain = [openai(*chat) for chat in CHATS]
    expected = load(write_jsonl(tmp_path / "plain.jsonl", plain), tokenizer=TOKENIZER)
    found = load(FILES[file](tmp_path, [DIALECTS[dialect](*chat) for chat in CHATS]), tokenizer=TOKENIZER)

    assert tokens_of(found) == tokens_of(expected)
    for row, (_, exchanges), (ids, _), runs in zip(plain, CHATS, tokens_of(found), replies_of(found), strict=True):
        assert ids == TOKENIZER.apply_chat_template(row["messages"], tools=row["tools"])["input_ids"]
        assert len(runs) == sum(bool(calls) + trained for _, calls, *_, trained in exchanges)


CHAT = [user("Time?"), assistant("Noon.")]
OTHER = [user("Day?"), assistant("Monday.")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", f"{dumps(CHAT)}\n{dumps(OTHER)}\n"),
        ("a.json", json.dumps([CHAT, OTHER], indent=2)),
        ("a.json", dumps([CHAT, OTHER])),
        ("a.json", json.dumps(CHAT, indent=2) + "\n" + json.dumps(OTHER, indent=2)),
        ("a.jsonl", f"{dumps({'id': 1, 'conversation': CHAT})}\n{dumps({'id': 2, 'conversation': OTHER})}"),
        ("a.json", dumps([{"turns": [{"assistant": a["content"], "human": u["content"]}]} for u, a in (CHAT, OTHER)])),
        ("a.csv", "chat\n" + "".join(f'"[{u!r}\n {a!r}]"\n' for u, a in (CHAT, OTHER))),  # As NumPy prints an array.
    ],
)
def test_bare_lists_and_any_column_name(rows, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert tokens_of(load(tmp_path / name, tokenizer=TOKENIZER)) == tokens_of(rows(CHAT, {"messages": OTHER}))


def test_of_several_chats_in_a_row_one_has_to_be_named(rows):
    row = {"rejected": OTHER, "chosen": CHAT}
    with pytest.raises(UserError, match=r"no format fits(.|\n)*messages: chosen$"):
        rows(row)
    assert tokens_of(rows(row, messages="chosen")) == tokens_of(rows(CHAT))
    with pytest.raises(UserError, match=r"dataset.messages names the column 'chose'.*Did you mean 'chosen'"):
        rows(row, messages="chose")


@pytest.mark.parametrize("spell", [dumps, repr, list])
def test_prompt_and_completion_may_be_turns(rows, spell):
    expected = tokens_of(rows([*CHAT[:1], assistant("Noon.", weight=0), *OTHER]))
    prompt, completion = spell([*CHAT, OTHER[0]]), spell(OTHER[1:])
    assert tokens_of(rows({"prompt": prompt, "completion": completion})) == expected
    assert tokens_of(rows({"in": prompt, "out": "Monday."}, prompt="{in}", completion="{out}")) == expected


def test_reasoning_and_remarks_before_calls_belong_to_their_turn(rows):
    call = {"name": "look", "arguments": {"city": "Rome"}}
    expected = rows([CHAT[0], assistant("I look.", reasoning_content="Hm.", tool_calls=[call, call])])
    turns = [
        CHAT[0],
        assistant("I look."),
        {"role": "function_call", "content": f"<think>\nHm.\n</think>\n\n<tool_call>{dumps(call)}</tool_call>"},
        {"type": "function_call", "call_id": "c2", "name": "look", "arguments": dumps(call["arguments"])},
    ]
    assert tokens_of(rows(turns)) == tokens_of(expected)
    assert replies_of(expected) == [[f"<why>Hm.</why>I look.{f'<call>{dumps(call)}</call>' * 2}<|im_end|>"]]


@pytest.mark.parametrize("tokenizer", [GPT_OSS, TOKENIZER], ids=["gpt-oss", "own"])
@pytest.mark.parametrize(
    ("reply", "apart"),
    [
        ("<think>Six hours on.</think>At noon.", assistant("At noon.", reasoning_content="Six hours on.")),
        ("<think>\nSix.\n</think>\n\nAt noon.", assistant("At noon.", reasoning_content="Six.")),
        ("<think>\n\n</think>\n\nAt noon.", assistant("At noon.")),
    ],
)
def test_think_tags_go_where_the_template_keeps_reasoning(rows, tokenizer, reply, apart):
    corpus = rows([CHAT[0], assistant(reply)], [CHAT[0], apart], tokenizer=tokenizer)
    inline, keyed = tokens_of(corpus)
    assert inline == keyed and inline[0] == tokenizer.apply_chat_template([CHAT[0], apart])["input_ids"]


def test_think_tags_stay_where_the_template_has_no_place_for_reasoning(rows):
    corpus = rows([CHAT[0], assistant("<think>Six.</think>Noon.")], tokenizer=chat_tokenizer())
    assert replies_of(corpus) == [["<think>Six.</think>Noon.<|im_end|>"]]


def test_template_options_of_the_dataset_and_of_each_row(rows, caplog):
    own = [{}, {"reasoning_effort": "high"}, {"model_identity": "A clock."}]
    corpus = rows(
        *({"messages": CHAT, "chat_template_kwargs": spelling} for spelling in (None, own[1], dumps(own[2]))),
        tokenizer=GPT_OSS,
        chat_template_kwargs={"reasoning_effort": "low"},
    )
    expected = [GPT_OSS.apply_chat_template(CHAT, **{"reasoning_effort": "low", **options}) for options in own]
    assert [ids for ids, _ in tokens_of(corpus)] == [encoding["input_ids"] for encoding in expected]
    assert replies_of(corpus, GPT_OSS) == [["Noon.<|return|>"]] * 3
    assert "does not read" not in caplog.text


def test_an_option_that_changes_how_a_reply_ends_is_followed(rows):
    template = TEMPLATE.replace("<|im_end|>\n{% endfor %}", "{{ eos_token if final else '<|im_end|>' }}\n{% endfor %}")
    chats = [{"messages": CHAT, "chat_template_kwargs": {"final": final}} for final in (False, True)]
    assert replies_of(rows(*chats, chat_template=template)) == [["Noon.<|im_end|>"], ["Noon.<|eos|>"]]


def test_a_rows_option_cannot_open_a_turn(rows):
    corpus = rows({"messages": CHAT, "chat_template_kwargs": {"x": "<|im_start|>"}}, chat_template="{{ x }}" + TEMPLATE)
    assert tokens_of(corpus)[0][0].count(TOKENIZER.convert_tokens_to_ids("<|im_start|>")) == 2


def test_options_that_cannot_take_effect_are_told(rows, caplog):
    rows(CHAT, chat_template_kwargs={"enable_thinking": False})
    assert "get the option 'enable_thinking', which the chat template does not read" in caplog.text
    with pytest.raises(UserError, match="chat_template_kwargs: 'tokenize' is no option"):
        rows({"messages": CHAT, "chat_template_kwargs": {"tokenize": True}})
    with pytest.raises(UserError, match="no chat template to render them"):
        rows({"prompt": "a", "completion": "b"}, chat_template="none", chat_template_kwargs={"a": 1})


def test_named_templates_are_chosen_row_by_row(rows):
    tokenizer = chat_tokenizer()
    tokenizer.chat_template = {name: name + TEMPLATE for name in ("default", "tool_use", "rag")}
    tools = [{"type": "function", "function": TOOL}]
    both = {"messages": CHAT}, {"messages": CHAT, "tools": tools}

    expected = [tokenizer.apply_chat_template(CHAT, tools=given, tokenize=False) for given in (None, tools)]
    assert texts_of(rows(*both, tokenizer=tokenizer)) == expected
    assert [text[:3] for text in texts_of(rows(*both, tokenizer=tokenizer, chat_template="rag"))] == ["rag"] * 2
    del tokenizer.chat_template["default"]
    with pytest.raises(
        UserError, match=r"no default chat template. Set dataset.chat_template to one of: tool_use, rag"
    ):
        rows({"prompt": "a", "completion": "b"}, tokenizer=tokenizer)
