"""Built-in and borrowed chat templates."""

import pytest
from transformers import AutoTokenizer, GenerationConfig

from meshtune.components.errors import UserError
from tests.harness import Job
from tests.tokenizers import CHAT_TEMPLATE, plain_tokenizer, tokenizer_for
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
from tests.unit_tests.model.fake_hub import NAME, FakeHub

MARKERS = ("<|im_start|>", "<|im_end|>")
BASE = plain_tokenizer(markers=MARKERS)
TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
CALLS = [{"function": {"name": "weather", "arguments": {"city": city}}} for city in ("Rome", "Köln")]
RESULTS = [{"role": "tool", "content": text} for text in ("sun", "rain")]


@pytest.fixture
def chats(tmp_path):
    return write_jsonl(
        tmp_path / "a.jsonl", [{"messages": [user("Hi"), assistant("Yes"), user("So"), assistant("No")]}]
    )


@pytest.mark.parametrize("thinker", [assistant("Wet.", reasoning_content="Hm"), assistant("<think>Hm</think> Wet.")])
def test_chatml_with_tools_and_reasoning(tmp_path, thinker):
    turns = [system("Be brief."), user("Hi"), thinker, user("And?"), assistant("", tool_calls=CALLS), *RESULTS, thinker]
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": turns, "tools": [TOOL]}])
    corpus = load(path, chat_template="chatml", tokenizer=BASE)
    calls = (
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call><|im_end|>'
    )
    last = "<think>\nHm\n</think>\n\nWet.<|im_end|>"
    assert replies_of(corpus, BASE) == [["Wet.<|im_end|>", calls, last]]
    (text,) = texts_of(corpus, BASE)
    opening, rest = text.split("<|im_end|>\n", 1)
    assert opening.startswith("<|im_start|>system\nBe brief.\n\n")
    assert '<tools>\n{"type": "function", "function": {"name": "weather", ' in opening
    assert rest == (
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nWet.<|im_end|>\n"
        f"<|im_start|>user\nAnd?<|im_end|>\n<|im_start|>assistant\n{calls}\n"
        "<|im_start|>user\n<tool_response>\nsun\n</tool_response>\n<tool_response>\nrain\n</tool_response><|im_end|>\n"
        f"<|im_start|>assistant\n{last}\n"
    )
    assert corpus.stop_token_ids == (BASE.convert_tokens_to_ids("<|im_end|>"),)


@pytest.mark.parametrize("adds_bos", [False, True])
def test_alpaca_needs_no_new_token_and_starts_as_plain_text_does(chats, adds_bos):
    tokenizer = plain_tokenizer(adds_bos=adds_bos)
    corpus = load(chats, chat_template="alpaca", system="Be brief.", tokenizer=tokenizer)
    assert texts_of(corpus, tokenizer) == [
        "<|bos|>" * adds_bos + "Be brief.\n\n### Instruction:\nHi\n\n### Response:\nYes<|eos|>\n\n"
        "### Instruction:\nSo\n\n### Response:\nNo<|eos|>"
    ]
    assert replies_of(corpus, tokenizer) == [["Yes<|eos|>", "No<|eos|>"]]
    assert corpus.stop_token_ids == (tokenizer.eos_token_id,)


def test_alpaca_refuses_tool_calls(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": [user("Hi"), assistant("", tool_calls=CALLS)]}])
    with pytest.raises(UserError, match=r"a.jsonl:1: .* no tool calls. Use chatml"):
        load(path, chat_template="alpaca")


def test_a_template_is_borrowed_from_a_folder_or_the_hub(tmp_path, chats):
    """The lender also has markers for images, which no chat here needs."""
    source = trl_template("qwen2_5") + "{% if images %}<|image|>{% endif %}"
    lender = plain_tokenizer(markers=(*MARKERS, "<|image|>"))
    lender.add_tokens(["<tool_call>"])
    lender.chat_template = source
    lender.save_pretrained(tmp_path / "lender")
    hub = FakeHub()
    hub.push(tmp_path / "lender")
    expected = tokens_of(load(chats, chat_template=source, tokenizer=BASE))
    with hub.serving(tmp_path / "hub"):
        for name in (str(tmp_path / "lender"), NAME):
            corpus = load(chats, chat_template=name, tokenizer=BASE)
            assert (tokens_of(corpus), corpus.chat_template) == (expected, source)
        with pytest.raises(UserError, match=r"^dataset.chat_template: lab/none is no file, and no model"):
            load(chats, chat_template="lab/none")


def test_templates_that_cannot_be_used(tmp_path, chats):
    tokenizer_for(trl_template("llama3")).save_pretrained(tmp_path / "llama")
    BASE.save_pretrained(tmp_path / "base")
    for name, message in {
        "chatml": r'chatml has markers .* model.new_tokens: \["<\|im_end\|>"\]$',
        tmp_path / "llama": r'new_tokens: \["<\|end_header_id\|>", "<\|eot_id\|>", "<\|start_header_id\|>"\]$',
        tmp_path / "base": "base has no chat template",
        "chatlm": "It may also be chatml, alpaca, or a model's id",
        "templates/mine.jinja": "neither Jinja nor a readable file",
    }.items():
        with pytest.raises(UserError, match=message):
            load(chats, chat_template=str(name), tokenizer=plain_tokenizer(markers=MARKERS[:1]))


def test_the_export_has_the_template_and_stops_where_it_ends_a_reply(tmp_path):
    job = Job.create(tmp_path, rows=[{"prompt": "Hi", "completion": "Yes"}], vocab_size=len(BASE))
    BASE.save_pretrained(job.model)
    job.run("dataset.chat_template=chatml")
    final = job.output / "final"
    prompt = AutoTokenizer.from_pretrained(final).apply_chat_template(
        [user("Hi")], tokenize=False, add_generation_prompt=True
    )
    assert prompt == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert BASE.convert_tokens_to_ids("<|im_end|>") in GenerationConfig.from_pretrained(final).eos_token_id


def test_all_of_a_lenders_named_templates_are_kept(tmp_path, chats):
    lender = plain_tokenizer(markers=MARKERS)
    lender.chat_template = {"default": CHAT_TEMPLATE, "tool_use": trl_template("qwen2_5")}
    lender.save_pretrained(tmp_path / "lender")
    assert load(chats, chat_template=str(tmp_path / "lender"), tokenizer=BASE).templates == lender.chat_template


def test_a_file_wins_over_the_built_in_name(tmp_path, chats, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "alpaca").write_text(trl_template("qwen2_5"))
    assert load(chats, chat_template="alpaca").chat_template == trl_template("qwen2_5")
