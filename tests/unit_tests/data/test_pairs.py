"""Preference pairs: every format gives the same two samples, and they stay together."""

import csv
import json
import random
import re
from pathlib import Path

import pytest
import yaml

from meshtune.cli import main
from meshtune.components.config.dataset import DatasetConfig, with_inherited_keys
from meshtune.components.config.method import RowKind
from meshtune.components.data import overview
from meshtune.components.data.batching.global_batch import GlobalBatches
from meshtune.components.data.formats.pairs import PAIR_FORMATS
from meshtune.components.data.prompts import Prompter, before_last_reply
from meshtune.components.errors import UserError
from tests.harness import Job
from tests.tokenizers import CHAT_TEMPLATE, plain_tokenizer, tokenizer_for
from tests.unit_tests.data.helpers import (
    TOKENIZER,
    assistant,
    labelled,
    load,
    load_mix,
    replies_of,
    samples_of,
    system,
    texts_of,
    tokens_of,
    trl_template,
    user,
    write_jsonl,
)

PAIR = {"prompt": "Time?", "chosen": "Noon.", "rejected": "Dunno."}
BASE_MODEL = plain_tokenizer(adds_bos=True)


@pytest.fixture
def rows(tmp_path):
    return lambda *rows, **keys: load(write_jsonl(tmp_path / "rows.jsonl", rows), **{"pairs": True, **keys})


def prompt_of(sample):
    return sample.input_ids[: (sample.labels != -100).argmax()].tolist()


def sharegpt(turn):
    return {"from": {"user": "human", "assistant": "gpt"}[turn["role"]], "value": turn["content"]}


def spellings(instruction, history, question, good, bad):
    """The name of the format, the row and the dataset's keys, for each way to write this pair."""
    turns = [*(turn for asked, said in history for turn in (user(asked), assistant(said))), user(question)]
    prompt = [system(instruction), *turns] if instruction else turns
    texts, column = {"chosen": good, "rejected": bad}, {"system": instruction}
    replies = {side: [assistant(text)] for side, text in texts.items()}
    chats = {side: prompt + reply for side, reply in replies.items()}
    yield "explicit", {"prompt": prompt, **replies}, {}
    yield "explicit", {"prompt": prompt, **chats}, {}
    yield "implicit", chats, {}
    yield "explicit", {"prompt": turns[0]["content"], **chats}, {}
    yield "messages", {"prompt": question, "messages": chats["chosen"], "score_chosen": 8, **chats}, {}
    yield "messages", {"messages": prompt, **texts}, {}
    yield "messages", {"dialogue": prompt, **texts}, {"messages": "dialogue"}
    single = {side: sharegpt(reply[0]) for side, reply in replies.items()}
    yield "sharegpt", {"conversations": list(map(sharegpt, turns)), **single, **column}, {}
    yield "alpaca", {"instruction": question, "input": "", "output": "?", "history": history, **texts, **column}, {}
    outputs = {"preferred_output": replies["chosen"], "non_preferred_output": replies["rejected"]}
    yield "openai", {"input": {"messages": prompt, "tools": []}, **outputs}, {}
    templates = {"prompt": "{q}", "chosen": "{good}", "rejected": "{bad}", "system": "{role}"}
    yield "explicit", {"q": turns if history else question, "good": good, "bad": bad, "role": instruction}, templates
    if not history:
        yield "explicit", {"prompt": question, **texts, **column}, {}
        yield "orca", {"question": question, **texts, **column}, {}
    speakers = {"user": "Human", "assistant": "Assistant"}
    said = "".join(f"\n\n{speakers[turn['role']]}: {turn['content']}" for turn in turns)
    yield "implicit", {**{side: f"{said}\n\nAssistant: {text}" for side, text in texts.items()}, **column}, {}


@pytest.mark.parametrize("seed", range(6))
def test_one_pair_in_every_format(tmp_path, seed):
    draw = random.Random(seed)

    def text():
        words = ["Hello", "world", "é😀", "007", '"a",', "{b}", "one\n\ntwo", "Hello"]
        return " ".join(draw.choices(words, k=draw.randint(1, 5)))

    instruction, history = text() * (seed % 2), [[text(), text()] for _ in range(seed % 3)]
    question, good, bad = text(), text(), text()
    turns = [*(turn for asked, said in history for turn in (user(asked), assistant(said))), user(question)]
    prompt = [system(instruction), *turns] if instruction else turns
    start = len(TOKENIZER.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"])
    whole = [TOKENIZER.apply_chat_template([*prompt, assistant(reply)])["input_ids"] for reply in (good, bad)]
    expected = [(ids, [-100] * start + ids[start:-1] + [-100]) for ids in whole]  # The last is a line break.
    sides = [{"input_ids": ids, "labels": labels} for ids, labels in expected]
    tokenized = "tokenized", {"chosen": sides[0], "rejected": sides[1]}, {}

    for name, row, keys in (*spellings(instruction, history, question, good, bad), tokenized):
        with (tmp_path / "a.csv").open("w", encoding="utf-8", newline="") as file:
            cells = [cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()]
            csv.writer(file).writerows([row, cells])
        for path in (write_jsonl(tmp_path / "a.jsonl", [row]), tmp_path / "a.csv"):
            corpus = load(path, pairs=True, **keys)
            summary = corpus.train[0].store.summary
            assert (summary.format, tokens_of(corpus)) == (name, expected), row
            assert len(summary.notes) == (good == bad) and not summary.warnings


@pytest.mark.parametrize("name", PAIR_FORMATS)
def test_the_manual_has_a_working_example_of_each_format(rows, name):
    manual = (Path(__file__).parents[3] / "docs" / "data.md").read_text(encoding="utf-8")
    row = json.loads(re.search(rf"\| `{name}` \| `(\{{.*?)` \|", manual)[1])
    assert rows(row).train[0].store.summary.format == name
    assert tokens_of(rows(row, format=name)) == tokens_of(rows(row))


@pytest.mark.parametrize("name", ["llama3", "qwen3", "gemma3", "mistral", "gptoss"])
def test_ids_are_the_whole_chat_with_one_bos_and_one_prompt(rows, name):
    tokenizer = tokenizer_for(trl_template(name), adds_bos=True)
    prompt = [system("Be brief."), user("One?"), assistant("Earlier"), user("Two?")]
    row = {"prompt": prompt, "chosen": "Good", "rejected": "Bad"}
    pair = samples_of(rows(row, tokenizer=tokenizer).train)
    for sample, reply in zip(pair, ("Good", "Bad"), strict=True):
        assert sample.input_ids.tolist() == tokenizer.apply_chat_template([*prompt, assistant(reply)])["input_ids"]
        (trained,) = labelled(sample, tokenizer)
        assert reply in trained and "Two?" not in trained
    assert prompt_of(pair[0]) == prompt_of(pair[1])


def test_without_a_chat_template_eos_is_appended_once(rows):
    corpus = rows({"prompt": "The sky is", "chosen": " blue", "rejected": " green"}, tokenizer=BASE_MODEL)
    assert texts_of(corpus, BASE_MODEL) == ["<|bos|>The sky is blue<|eos|>", "<|bos|>The sky is green<|eos|>"]
    assert replies_of(corpus, BASE_MODEL) == [[" blue<|eos|>"], [" green<|eos|>"]]


def test_a_token_that_spans_the_prompt_and_one_reply_is_labelled_in_both(rows):
    corpus = rows({"prompt": "Hi", "chosen": "\nOne", "rejected": "Two"})
    assert replies_of(corpus) == [["\n\nOne<|im_end|>"], ["\nTwo<|im_end|>"]]
    for row in (
        {"prompt": "Hello wor", "chosen": "ld", "rejected": "!"},
        {**PAIR, "prompt": "Hello\n", "chosen": "\nA"},
    ):
        chosen, rejected = samples_of(rows(row, tokenizer=BASE_MODEL).train)
        assert prompt_of(chosen) == prompt_of(rejected) != []


def test_an_empty_think_block_is_labelled_if_the_other_reply_reasons(rows):
    tokenizer = tokenizer_for(trl_template("qwen3"))
    corpus = rows({"prompt": "Hi", "chosen": "<think>\nHm\n</think>\n\nA", "rejected": "B"}, tokenizer=tokenizer)
    expected = [["<think>\nHm\n</think>\n\nA<|im_end|>"], ["<think>\n\n</think>\n\nB<|im_end|>"]]
    assert replies_of(corpus, tokenizer) == expected


def test_a_template_that_writes_the_prompt_in_two_ways_is_refused(rows):
    with pytest.raises(UserError, match=r"rows.jsonl:1: chosen and rejected differ before.*dataset.chat_template"):
        rows(
            {**PAIR, "chosen": [assistant("A"), user("?"), assistant("B")]},
            chat_template="{{ messages | length }}" + CHAT_TEMPLATE,
        )


@pytest.mark.parametrize(
    ("prompt", "good", "bad"),
    [
        ("The sky is", " blue.", " black."),
        ("The sky is", " blue", " bluer"),
        ("The sky is", " blue", " blue and wide"),
        ("The sky is", " blue", " blue"),
        ("天空是", "蓝色", "绿色"),
        ("<|im_start|>user\nHi", "<|im_end|>", "<|im_start|>"),
    ],
)
def test_a_shared_text_is_cut_between_words_and_special_tokens(rows, prompt, good, bad):
    corpus = rows({"chosen": prompt + good, "rejected": prompt + bad})
    assert [prompt_of(sample) for sample in samples_of(corpus.train)] == [TOKENIZER(prompt)["input_ids"]] * 2
    assert replies_of(corpus) == [[f"{good}<|eos|>"], [f"{bad}<|eos|>"]]


def test_tools_calls_and_template_options_reach_both_replies(rows):
    tools = [{"type": "function", "function": {"name": "clock"}}]
    call = assistant("", tool_calls=[{"function": {"name": "clock", "arguments": "{}"}}])
    good, bad = [call, {"role": "tool", "content": "12"}, assistant("Noon.")], [assistant("Dunno.")]
    own = {"prompt": [user("Time?")], "chosen": good, "rejected": bad, "tools": tools}
    openai = {
        "input": {"messages": own["prompt"], "tools": tools},
        "preferred_output": good,
        "non_preferred_output": bad,
    }
    for row in (own, openai):
        corpus = rows(row | {"chat_template_kwargs": {"mood": "Calm"}}, chat_template="{{ mood }}" + CHAT_TEMPLATE)
        assert all(text.startswith("Calm<|im_start|>tools\n") for text in texts_of(corpus))
        called = '<call>{"name": "clock", "arguments": {}}</call><|im_end|>'
        assert replies_of(corpus) == [[called, "Noon.<|im_end|>"], ["Dunno.<|im_end|>"]]


def test_identical_and_cut_pairs_are_counted_and_named(rows, caplog):
    long = "x" * 99
    corpus = rows(
        PAIR,
        {**PAIR, "rejected": "Noon."},
        {**PAIR, "prompt": long},
        {**PAIR, "chosen": long + "a", "rejected": long + "b"},
        {**PAIR, "rejected": long},
        max_length=40,
    )
    assert [sample.origin[-1] for sample in samples_of(corpus.train)] == list("11224455")
    assert max(map(len, samples_of(corpus.train))) == 40
    for said in (
        r"1 of 5 rows have identical chosen and rejected replies\. They are kept.* First: rows.jsonl:2",
        r"1 of 5 rows are dropped, as chosen or rejected has no labelled reply within dataset.max_length.*jsonl:3",
        r"1 of 5 rows have identical chosen and rejected replies within dataset.max_length \(40\).*jsonl:4",
        r"2 of 5 rows are cut to dataset.max_length.*jsonl:4",
    ):
        assert re.search(said, caplog.text)
    ((_, counts),) = overview.counts(corpus)
    assert (counts["rows"], counts["cut"], counts["dropped"], counts["pairs"]) == (5, 2, 1, 4)


def test_a_pair_is_dropped_if_one_half_has_no_label(rows, caplog):
    early, late = ({"input_ids": [1, 2, 3], "labels": labels} for labels in ([-100, 2, 3], [-100, -100, 3]))
    none = {"input_ids": [1, 2], "labels": [-100, -100]}
    pairs = [{"chosen": early, "rejected": other} for other in (late, none, {"input_ids": [1, 4]})]
    assert tokens_of(rows(*pairs, max_length=2, tokenizer=None)) == [([1, 2], [-100, 2]), ([1, 4], [1, 4])]
    assert caplog.text.count("1 of 3 rows are dropped") == 2


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({**PAIR, "rejected": " "}, "the column 'rejected' is empty"),
        ({**PAIR, "chosen": []}, "the column 'chosen' is empty"),
        ({**PAIR, "chosen": None}, "the column 'chosen' is empty"),
        ({**PAIR, "chosen": [assistant("")]}, "turn 2: the assistant's reply is empty"),
        ({**PAIR, "rejected": [assistant("No", weight=0)]}, "rejected has no assistant's reply to train on"),
        ({**PAIR, "prompt": [user("Hi"), assistant("Noon.")]}, "the prompt ends with a reply"),
        ({"chosen": [user("A"), assistant("B")], "rejected": [user("C"), assistant("D")]}, "with the same prompt"),
        ({"chosen": [assistant("B")], "rejected": [assistant("D")]}, "with the same prompt"),
        ({"chosen": "Yes", "rejected": "Yet"}, "with the same prompt"),
        ({"chosen": "\n\nHuman: Hi\n\nAssistant: Ho", "rejected": "\n\nHuman: Hi\n\nAssistant:"}, "reply is empty"),
        ({"chosen": "It is a", "rejected": "It is b", "system": "Be."}, "no place for 'system'"),
        ({"chosen": {"input_ids": [1, 2]}, "rejected": [1, 3]}, "rejected must be an object with 'input_ids'"),
        ({"chosen": {"input_ids": [1, 2]}, "rejected": {"input_ids": [1, 5000]}}, "outside the model's vocabulary"),
        ({"input": ["Hi"], "preferred_output": "A", "non_preferred_output": "B"}, "must be an object with 'messages'"),
    ],
)
def test_broken_pairs(rows, row, message):
    with pytest.raises(UserError, match=f"^rows.jsonl:1: .*{message}"):
        rows(row)


def test_a_prompt_is_never_left_out_in_silence(rows, caplog):
    row = {"id": 1, "asked": "What is it?", "chosen": "It is noon.", "rejected": "It is late."}
    with pytest.raises(UserError, match=r'dataset.prompt: "\{asked\}".*dataset.format: implicit'):
        rows(row)
    assert replies_of(rows(row, prompt="{asked}"))[0] == ["It is noon.<|im_end|>"]
    assert replies_of(rows(row, format="implicit"))[0] == [" noon.<|eos|>"]
    rows({"prompt": "Other", "chosen": [user("Hi"), assistant("A")], "rejected": [user("Hi"), assistant("B")]})
    assert "and another prompt, which is not used" in caplog.text


def test_batches_mixes_and_held_out_rows_keep_pairs_whole(tmp_path):
    def file(name, count):
        pairs = [
            {"prompt": f"{name}{n}", "chosen": f"good {name}{n}", "rejected": f"bad {name}{n}"} for n in range(count)
        ]
        pairs[1]["rejected"] = ""
        return {"path": write_jsonl(tmp_path / f"{name}.jsonl", pairs), "skip_broken_rows": True}

    train = [file("a", 30) | {"limit": 21, "validation_share": 0.25, "weight": 1}, file("b", 6) | {"weight": 3}]
    corpus = load_mix(train, [file("c", 4)], pairs=True)
    for mix, sizes in ((corpus.train, [8, 8, 4]), (corpus.validation, [8])):
        batches = GlobalBatches(mix, 8, seed=1)
        assert batches.steps_per_epoch == len(sizes)
        for step, size in enumerate(sizes * 2, 1):
            replies = [labelled(sample)[0] for sample in batches[step]]
            assert len(replies) == 2 * size and all(reply.startswith("good") for reply in replies[::2])
            assert [reply.replace("good", "bad") for reply in replies[::2]] == replies[1::2]
    assert not {sample.origin for sample in samples_of(corpus.train)} & {
        s.origin for s in samples_of(corpus.validation)
    }


def test_validation_data_inherits_the_templates_or_has_its_own_format(tmp_path, rows):
    keys = {"prompt": "{q}", "chosen": "{good}", "rejected": "{bad}"}
    train = {"path": str(write_jsonl(tmp_path / "a.jsonl", [{"q": "Time?", "good": "Noon.", "bad": "Dunno."}])), **keys}
    for path in (train["path"], str(write_jsonl(tmp_path / "b.jsonl", [PAIR]))):
        validation = with_inherited_keys({"path": path}, (DatasetConfig(**train),))
        corpus = load_mix([train], [validation], pairs=True)
        assert [labelled(sample) for sample in samples_of(corpus.validation)] == replies_of(rows(PAIR))


def test_pairs_given_to_sft_name_the_method(rows, caplog):
    for _, row, keys in spellings("", [], "Time?", "Noon.", "Dunno."):
        if "output" in row or len(row.get("messages", ())) == 2:
            caplog.clear()
            assert len(tokens_of(rows(row, pairs=False))) == 1
            assert "set method.name: dpo" in caplog.text
            continue
        with pytest.raises(UserError, match=r"set method.name: dpo"):
            rows(row, pairs=False, **keys)
    with pytest.raises(UserError) as refusal:
        rows(PAIR, pairs=False)
    hint = yaml.safe_load(str(refusal.value).partition("for example:\n")[2].partition("\nor,")[0])["dataset"]
    caplog.clear()
    assert hint["completion"] == "{chosen}" and replies_of(rows(PAIR, pairs=False, **hint)) == [["Noon.<|im_end|>"]]
    assert "method.name" not in caplog.text


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        ({"prompt": "Hi", "completion": "Ho"}, {}),
        ({"messages": [user("Hi"), assistant("Ho")]}, {}),
        ({"input_ids": [1, 2]}, {}),
        ({"q": "Hi", "a": "Ho"}, {"prompt": "{q}"}),
        (PAIR, {"completion": "{chosen}"}),
        (PAIR, {"format": "text"}),
        (None, {}),
    ],
)
def test_single_replies_given_to_a_pair_method_name_the_keys(rows, row, keys):
    megatron = Path(__file__).parent / "megatron_files" / "int32"
    with pytest.raises(UserError, match=r"dataset.chosen and dataset.rejected.*method.name: sft"):
        rows(row, **keys) if row else load(megatron, pairs=True)


def test_keys_that_do_not_go_with_pairs(rows):
    with pytest.raises(UserError, match=r"dataset\.train_on"):
        rows(PAIR, train_on="all")
    with pytest.raises(UserError, match=r"dataset.chosen names the column 'chose'.*Did you mean 'chosen'"):
        rows(PAIR, chosen="{chose}")


@pytest.mark.parametrize(
    ("row", "typed", "keys", "tokenizer"),
    [
        ({"system": "Be.", "question": "Time?", "chosen": "A", "rejected": "B"}, "Time?", {}, TOKENIZER),
        ({"q": "Time?", "chosen": "A", "rejected": "B"}, "Time?", {"prompt": "Q: {q}", "system": "Be."}, TOKENIZER),
        ({"instruction": "Time?", "chosen": "A", "rejected": "B"}, "Time?", {}, BASE_MODEL),
        ({"chosen": "The sky is blue", "rejected": "The sky is red"}, "The sky is", {}, TOKENIZER),
    ],
)
def test_a_typed_prompt_gets_the_tokens_of_training(rows, tmp_path, row, typed, keys, tokenizer):
    chosen, _ = samples_of(rows(row, tokenizer=tokenizer, **keys).train)
    dataset = DatasetConfig(path=str(tmp_path / "rows.jsonl"), **keys)
    prompter = Prompter(dataset, tokenizer, tokenizer.chat_template, None, RowKind(pairs=True))
    assert prompter.prompt([prompter.user_turn(typed)]).ids == before_last_reply(chosen) != []


def test_a_dpo_run_is_evaluated_on_its_chosen_replies(tmp_path):
    job = Job.create(tmp_path, rows=[PAIR, {**PAIR, "chosen": "Late."}], vocab_size=len(TOKENIZER))
    TOKENIZER.save_pretrained(job.model)
    job.run("method.name=dpo step_scheduler.max_steps=1")
    path, output = write_jsonl(tmp_path / "test.jsonl", [PAIR, {**PAIR, "chosen": "Soon."}]), tmp_path / "scored.jsonl"
    assert main(["generate", str(job.output), "--evaluate", str(path), "--output", str(output)]) == 0
    assert [json.loads(line)["reference"] for line in output.read_text().splitlines()] == ["Noon.", "Soon."]
