import io
import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from meshtune import load_config
from meshtune.cli import main
from meshtune.components.config.method import RowKind
from meshtune.components.data.formats.prompts import before_last_reply
from meshtune.components.data.prompts import Prompter
from meshtune.components.generation.sampler import LocalSampler
from meshtune.components.model.source import ModelSource
from meshtune.recipes.choices import corpus_of
from tests.harness import Job
from tests.tiny_models import write_rows
from tests.tokenizers import chat_tokenizer, plain_tokenizer

ANSWERS = {"Hello world": "one", "My card has not yet arrived": "two", "Thank you": "a large coffee"}
ROWS = [{"text": text, "category": answer} for text, answer in ANSWERS.items()]
TEMPLATES = "dataset.system=Name dataset.prompt=Q:{text} dataset.completion={category}"


def text_job(folder, tokenizer, rows=ROWS):
    job = Job.create(folder, rows=rows, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(job.model)
    return job


@pytest.fixture(
    scope="module", params=["", "peft.target_modules=q_proj,v_proj,up_proj,down_proj"], ids=["full", "lora"]
)
def taught(request, tmp_path_factory):
    """A run whose model knows ROWS by heart."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        job = text_job(tmp_path_factory.mktemp("taught"), chat_tokenizer())
        job.run(f"{TEMPLATES} {request.param} step_scheduler.max_steps=30 optimizer.lr=1e-2 optimizer.eps=1e-8")
    return job


@pytest.fixture
def generate(taught, capsys):
    def run(*words):
        assert main(["generate", str(taught.output), *map(str, words)]) == 0
        return capsys.readouterr().out.splitlines()

    return run


WEATHER, CLOCK = ({"name": name, "parameters": {"type": "object"}} for name in ("weather", "clock"))
MOOD = "{% if mood %}mood: {{ mood }}\n{% endif %}"


def test_tools_and_template_options_come_from_the_row_the_command_or_the_run(tmp_path, monkeypatch, capsys):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": {}}}]}
    chat, tokenizer = [{"role": "user", "content": "Hello"}], chat_tokenizer()
    tokenizer.chat_template = MOOD + tokenizer.chat_template
    job = text_job(tmp_path, tokenizer, [{"messages": [*chat, call], "tools": [WEATHER]}])
    job.run("+dataset.chat_template_kwargs.mood=calm")
    asked, replies = [], LocalSampler.replies

    def noting(sampler, requests, decoding):
        asked.extend(request.prompt.tolist() for request in requests)
        return replies(sampler, requests, decoding)

    def prompts(*words):
        asked.clear()
        assert main(["generate", str(job.output), "--max-new-tokens=1", *map(str, words)]) == 0
        return asked

    def stock(tool, mood, turns=chat):
        tools = tool and [{"type": "function", "function": tool}]
        return tokenizer.apply_chat_template(turns, tools=tools, mood=mood, add_generation_prompt=True)["input_ids"]

    monkeypatch.setattr(LocalSampler, "replies", noting)
    tools = tmp_path / "tools.json"
    tools.write_text(json.dumps([CLOCK]))
    options = "--tools", tools, "--chat-template-kwargs", '{"mood": "glad", "unread": 1}'
    assert prompts("--prompt", "Hello") == [stock(WEATHER, "calm")]
    result = [*chat, call | {"content": ""}, {"role": "tool", "content": "rain"}]
    rows = [
        {"prompt": "Hello"},
        {"prompt": "Hello", "tools": [WEATHER], "chat_template_kwargs": {"mood": "sad"}},
        {"messages": [*result, {"role": "assistant", "content": "It rains."}]},
    ]
    found = prompts("--prompts", write_rows(tmp_path / "asked.jsonl", rows), *options)
    assert found == [stock(CLOCK, "glad"), stock(WEATHER, "sad"), stock(CLOCK, "glad", result)]
    assert capsys.readouterr().err.count("'unread', which the chat template does not read") == 1
    test = write_rows(tmp_path / "test.jsonl", [{"messages": [*chat, call]}])
    assert prompts("--evaluate", test, *options) == [stock(CLOCK, "glad")] * 2
    tools.write_text("[]")
    assert prompts("--prompt", "Hello", "--tools", tools) == [stock(None, "calm")]

    tools.write_text('[{"title": "clock"}]')
    for words, message in [
        (["--tools", tools], "tools.json: a tool must be an object with a 'name'"),
        (["--tools", tmp_path / "gone.json"], "gone.json: No such file"),
        (["--chat-template-kwargs", "mood=sad"], "should be a JSON object"),
        (["--prompts", write_rows(tmp_path / "bad.jsonl", [{"prompt": "Hi", "tools": [1]}])], "bad.jsonl:1: a tool"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            prompts(*words)
        assert message in capsys.readouterr().err


def test_a_prompt_and_files_of_prompts_get_the_taught_answers(generate, tmp_path):
    assert generate("--prompt", "Thank you") == ["a large coffee"]
    assert generate("--prompt", "Thank you", "--max-new-tokens", 1) == ["a"]
    (tmp_path / "prompts.txt").write_text("\n\n".join(ANSWERS))
    (tmp_path / "prompts.csv").write_text("\n".join(["Text", *ANSWERS]))
    for name in ("prompts.txt", "prompts.csv"):
        assert [json.loads(line)["answer"] for line in generate("--prompts", tmp_path / name)] == [*ANSWERS.values()]


def test_a_chat_remembers_its_turns_until_told_to_forget(generate, monkeypatch):
    asked, replies = [], LocalSampler.replies

    def noting(sampler, requests, decoding):
        asked.append(chat_tokenizer().decode(requests[0].prompt))
        return replies(sampler, requests, decoding)

    monkeypatch.setattr(LocalSampler, "replies", noting)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello world\n\nThank you\n/new\nHello world\n"))
    said = generate("--max-new-tokens", 4)
    assert said[0] == said[-1] == "one"
    first = "<|im_start|>system\nName<|im_end|>\n<|im_start|>user\nQ:Hello world<|im_end|>\n<|im_start|>assistant\n"
    assert asked == [
        first,
        f"{first}one<|im_end|>\n<|im_start|>user\nQ:Thank you<|im_end|>\n<|im_start|>assistant\n",
        first,
    ]


def test_exact_match_of_the_tuned_and_the_base_model(taught, generate, tmp_path):
    test = write_rows(tmp_path / "test.jsonl", [*ROWS, {"text": "Thank you", "category": "a large"}])
    tuned, base = generate("--evaluate", test, "--output", tmp_path / "answers.jsonl", "--max-new-tokens", 6)
    assert (tuned.split(), base.split()[3]) == (["tuned", "exact", "match", "75.0%", "(3", "of", "4)"], "0.0%")

    row = json.loads((tmp_path / "answers.jsonl").read_text().splitlines()[0])
    tokenizer = chat_tokenizer()
    chat = [{"role": "system", "content": "Name"}, {"role": "user", "content": "Q:Hello world"}]
    ids = torch.tensor([tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]])
    stock = AutoModelForCausalLM.from_pretrained(taught.model).generate(ids, max_new_tokens=6)[0, -6:]
    assert row == {
        "origin": "test.jsonl:1",
        "reference": "one",
        "tuned": "one",
        "base": tokenizer.decode(stock).strip(),
    }


def test_a_row_is_asked_as_it_was_trained_and_one_that_is_cut_is_not_judged(tmp_path, capsys, caplog, monkeypatch):
    rows = [{"prompt": "Hello", "completion": reply, "system_prompt": "Name"} for reply in ("one", "two " * 99)]
    job, asked, replies = text_job(tmp_path, chat_tokenizer(), rows), [], LocalSampler.replies
    job.run("dataset.max_length=40 step_scheduler.max_steps=1")

    def noting(sampler, requests, decoding):
        asked.extend(chat_tokenizer().decode(request.prompt) for request in requests)
        return replies(sampler, requests, decoding)

    monkeypatch.setattr(LocalSampler, "replies", noting)
    monkeypatch.setenv("HOME", str(tmp_path))
    command = ["generate", str(job.output), "--max-new-tokens=1"]
    assert main([*command, "--evaluate=~/rows.jsonl"]) == 0
    assert "of 1)" in capsys.readouterr().out and "leave out 1 of 2 rows" in caplog.text

    write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Hello", "system_prompt": "Order"}])
    assert main([*command, "--prompts=~/prompts.jsonl", "--output=~/answers.jsonl"]) == 0
    assert asked[-1] == asked[0].replace("Name", "Order") != asked[0]
    assert (tmp_path / "answers.jsonl").exists()


def test_mistakes(taught, tmp_path, capsys):
    kept = write_rows(tmp_path / "kept.jsonl", [{"other": 1}])
    for words, message in [
        ([tmp_path], "no run's folder"),
        ([taught.output, "--evaluate"], "no validation data"),
        ([taught.output, "--prompts", kept], "kept.jsonl:1: the row has no column 'text'"),
        ([taught.output, "--evaluate", taught.folder / "rows.jsonl", "--output", kept], "Name a new file"),
        (
            [taught.output, "--evaluate", taught.folder / "rows.jsonl", "--base-model", tmp_path / "gone"],
            "--base-model",
        ),
    ]:
        with pytest.raises(SystemExit, match="2"):
            main(["generate", *map(str, words)])
        assert message in capsys.readouterr().err
    assert kept.read_text() == '{"other": 1}\n'


def test_the_held_out_rows_are_evaluated_and_a_prompt_needs_neither_data_nor_base(tmp_path, capsys):
    job = text_job(tmp_path, plain_tokenizer(), ROWS * 2)
    job.run(f"{TEMPLATES} dataset.validation_share=0.34")
    assert main(["generate", str(job.output), "--evaluate"]) == 0
    assert capsys.readouterr().out.count("of 2)") == 2
    shutil.rmtree(job.model)
    (tmp_path / "rows.jsonl").unlink()
    assert main(["generate", str(job.output / "final"), "--prompt", "Hello", "--max-new-tokens=2"]) == 0
    assert "follow the run's config alone" in capsys.readouterr().err


def test_a_run_on_the_users_own_rows(tmp_path, capsys):
    job = text_job(tmp_path, chat_tokenizer())
    (tmp_path / "own.py").write_text(f"def rows(path): return {ROWS}")
    job.run(f"{TEMPLATES} dataset._target_={tmp_path}/own.py:rows")
    assert main(["generate", str(job.output), "--evaluate", str(write_rows(tmp_path / "test.jsonl", ROWS[:2]))]) == 0
    assert capsys.readouterr().out.count("of 2)") == 2


TYPED = "Hello <|eos|> world"
CHAT = [{"role": role, "content": text} for role, text in [("system", "Hi"), ("user", TYPED), ("assistant", "one")]]


@pytest.mark.parametrize(
    ("tokenizer", "row", "overrides"),
    [
        (chat_tokenizer, {"messages": CHAT}, []),
        (chat_tokenizer, {"q": TYPED, "a": "one"}, ["dataset.prompt=Say: {q}", "dataset.completion={a}"]),
        (plain_tokenizer, {"q": TYPED, "a": "one"}, ["dataset.prompt={q}\nA: ", "dataset.completion={a}"]),
        (plain_tokenizer, {"instruction": TYPED, "output": "one"}, ["dataset.system=Be brief."]),
        (chat_tokenizer, {"text": TYPED}, []),
    ],
)
def test_a_prompt_has_the_tokens_that_training_had(tmp_path, tokenizer, row, overrides):
    config = load_config(text_job(tmp_path, tokenizer(adds_bos=True), [row]).yaml, overrides)
    source = ModelSource.open(config.model)
    corpus = corpus_of(config, source)
    sample = corpus.train[0].store[0]
    prompter = Prompter(config.datasets[0], source.tokenizer, source.tokenizer.chat_template, None, RowKind())
    expected = sample.input_ids[:-1].tolist() if "text" in row else before_last_reply(sample)
    assert prompter.prompt([prompter.user_turn(TYPED)]).ids == expected
