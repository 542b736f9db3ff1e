import re
import shutil

import pytest

from meshtune.cli import main
from meshtune.components.checkpoint.modelfile import modelfile
from meshtune.components.config.dataset import DatasetConfig
from meshtune.components.config.method import RowKind
from meshtune.components.data.prompts import Prompter
from tests.harness import Job
from tests.serving import has_llama_cpp, llama_server, ollama_server
from tests.tiny_models import write_rows
from tests.tokenizers import llama_tokenizer

ANSWERS = {"Hello": "one", "My card": "two", "Thanks": "a tea"}
ROWS = [{"text": text, "category": answer} for text, answer in ANSWERS.items()]
# It would end SYSTEM early, add a parameter, and call on the Go template. The no-break space would be dropped.
AWKWARD = '"""\nPARAMETER seed 1\n{{ .Prompt }}\\n\xa0é'


def text_job(folder):
    tokenizer = llama_tokenizer()
    job = Job.create(folder, rows=[row | {"system": AWKWARD} for row in ROWS], vocab_size=len(tokenizer))
    tokenizer.save_pretrained(job.model)
    return job


def chat(*texts):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """An adapter that knows ROWS by heart, merged and quantized."""
    if not has_llama_cpp():
        pytest.skip("needs llama.cpp's programs on the PATH, and its converter in LLAMA_CPP_DIR")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        job = text_job(tmp_path_factory.mktemp("gguf"))
        keys = "dataset.prompt=Q:{text} dataset.completion={category} peft=lora"
        job.run(f"{keys} step_scheduler.max_steps=40 optimizer.lr=1e-2 optimizer.eps=1e-8")
        folder = job.folder / "gguf"
        assert main(["export", str(job.output), "-o", str(folder), "--format", "gguf", "--quantize", "Q5_1"]) == 0
    return folder


def test_llama_cpp_gives_the_taught_answers_and_stops(exported):
    assert sorted(path.name for path in exported.iterdir()) == [
        "Modelfile",
        "README.md",
        "model-q5_1.gguf",
        "training.json",
    ]
    assert not list(exported.parent.glob(".*"))
    with llama_server(exported / "model-q5_1.gguf") as reply:
        for text, answer in ANSWERS.items():
            turns = [{"role": "system", "content": AWKWARD}, *chat(f"Q:{text}")]
            tokens = llama_tokenizer().apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
            assert reply(turns, 20) == (answer, len(tokens))


@pytest.mark.skipif(not shutil.which("ollama"), reason="needs ollama")
def test_ollama_asks_as_training_did(exported):
    def stock(system, *texts, **options):
        turns = [{"role": "system", "content": system}, *chat(*texts)]
        return llama_tokenizer().apply_chat_template(turns, add_generation_prompt=True, **options)

    with ollama_server(exported) as reply:
        for text, answer in ANSWERS.items():
            assert reply(chat(text), 20) == (answer, len(stock(AWKWARD, f"Q:{text}")["input_ids"]))
        for opening, system in [([], AWKWARD), ([{"role": "system", "content": "Other"}], "Other")]:
            text = reply([*opening, *chat("a", "b", "c")], 1, _debug_render_only=True)
            assert "<s>" + text == stock(system, "Q:a", "b", "Q:c", tokenize=False)


def modelfile_for(tmp_path, system, template=True):
    tokenizer = llama_tokenizer()
    path = write_rows(tmp_path / "rows.jsonl", [row | {"system": system} for row in ROWS])
    dataset = DatasetConfig(path=str(path), prompt='Say "{text}" {{{{ now', completion="{category}")
    template = tokenizer.chat_template if template is True else template
    return modelfile("model.gguf", Prompter(dataset, tokenizer, template, None, RowKind()), "<s>", ["<|over|>"])


def test_text_stays_text_in_the_modelfile(tmp_path):
    plain = modelfile_for(tmp_path, 'Say "{{ .Prompt }}".\nBe brief.')
    assert '\nSYSTEM """Say "{{ .Prompt }}".\nBe brief."""\nPARAMETER stop "<|over|>"\n' in plain
    assert r'{{- "<|go|>user\nSay \"" }}' in plain and r'{{- "\" {{ now<|over|>\n<|go|>assistant\n" }}' in plain
    awkward = modelfile_for(tmp_path, AWKWARD)
    assert r'or .System "\"\"\"\nPARAMETER seed 1\n{{ .Prompt }}\\n\U000000a0é"' in awkward
    assert re.findall(r"^([A-Z]+) ", awkward, re.MULTILINE) == ["FROM", "TEMPLATE", *["PARAMETER"] * 3]


def test_a_template_that_a_modelfile_cannot_repeat_gets_the_last_message(tmp_path, caplog):
    assert '.Role "assistant"' not in modelfile_for(tmp_path, "Hi", template=None) and not caplog.text
    counting = "{{ messages | length }}" + llama_tokenizer().chat_template
    assert '.Role "assistant"' not in modelfile_for(tmp_path, "Hi", counting)
    assert "only a chat's last message" in caplog.text


def test_a_missing_or_failing_tool_is_named_and_leaves_nothing(tmp_path, monkeypatch, capsys):
    job = text_job(tmp_path)
    job.run("dataset.prompt={text} dataset.completion={category}")
    monkeypatch.setenv("PATH", str(tools := tmp_path / "tools"))
    monkeypatch.delenv("LLAMA_CPP_DIR", raising=False)

    def refusal(*words, code=2):
        with pytest.raises(SystemExit, match=str(code)):
            main(["export", str(job.output), "-o", str(tmp_path / "out"), *map(str, words)])
        assert not list(tmp_path.glob("*out*"))
        return capsys.readouterr().err

    assert "needs --format gguf" in refusal("--quantize", "q8_0")
    assert "git clone" in refusal("--format", "gguf")
    gguf = "--format", "gguf", "--llama-cpp", tools
    assert f"{tools} has no convert_hf_to_gguf.py" in refusal(*gguf)
    tools.mkdir()
    (tools / "convert_hf_to_gguf.py").write_text("import sys; sys.exit('Model Tiny is not supported')")
    assert "conda-forge" in refusal(*gguf, "--quantize", "q4_k_m")
    assert "Model Tiny is not supported" in refusal(*gguf, "--quantize", "q8_0", code=1)
    (tools / "llama-quantize").write_text("#!/bin/sh\necho '  15  or  Q4_K_M  :  4.58G'")
    (tools / "llama-quantize").chmod(0o755)
    assert "Did you mean 'q4_k_m'?" in refusal(*gguf, "--quantize", "q4km")


def test_new_tokens_are_printed_unless_they_stop(tmp_path):
    gguf, known = pytest.importorskip("gguf"), len(llama_tokenizer())
    job = text_job(tmp_path)
    keys = "model.new_tokens=[<yes>,<end>,<|no|>] model.eos_token=<end> dataset.chat_template=none"
    job.run(f"{keys} dataset.prompt={{text}} dataset.completion=<yes>")
    writer = gguf.GGUFWriter(tmp_path / "converted", "llama")
    writer.add_token_types([gguf.TokenType.CONTROL] * (known + 3))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    stand_in = f"import shutil, sys; shutil.copy({str(tmp_path / 'converted')!r}, sys.argv[2].partition('=')[2])"
    (tmp_path / "convert_hf_to_gguf.py").write_text(stand_in)
    words = job.output, "-o", tmp_path / "out", "--format", "gguf", "--llama-cpp", tmp_path
    assert main(["export", *map(str, words)]) == 0
    types = gguf.GGUFReader(tmp_path / "out/model-f16.gguf").get_field("tokenizer.ggml.token_type").contents()
    assert [token for token, kind in enumerate(types) if kind == gguf.TokenType.USER_DEFINED] == [known, known + 2]
