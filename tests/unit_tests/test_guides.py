"""The guides and the main pages' first examples, as their pages have them, on tiny models."""

import json
import re
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from PIL import Image

from meshtune.cli import main
from tests.manual import ROOT, blocks, commands
from tests.serving import has_llama_cpp, ollama_environment
from tests.tiny_models import save_tiny_model, write_rows
from tests.tiny_vision import save_tiny_vlm
from tests.tokenizers import llama_tokenizer

GUIDES = ROOT / "docs/guides"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# To save time, these are added to the pages' commands.
SHORTER = {"train": ["step_scheduler.max_steps=2"], "generate": ["--max-new-tokens=2"]}
RESULTS = {
    "classifier": ["answers.jsonl", "labels.jsonl", "runs/classifier/best/README.md"],
    "tool-calling": ["tools-model/model.safetensors"],
    "sft-dpo-serve": ["runs/dpo/final/adapter_model.safetensors", *["shop/model-q8_0.gguf"] * has_llama_cpp()],
}
BRIEFER = SHORTER | {"train": ["step_scheduler.max_steps=1", "generation.max_new_tokens=2"]}
FIRST_EXAMPLES = {
    "README.md": "runs/intents/final/model.safetensors",
    "docs/training.md": "runs/smollm2_cpu/final/model.safetensors",
    "docs/lora.md": "runs/lora/final/adapter_model.safetensors",
    "docs/dropout.md": "runs/intents/final/adapter_model.safetensors",
    "docs/dpo.md": "runs/polite/final/model.safetensors",
    "docs/grpo.md": "runs/maths/final/model.safetensors",
}


def save_under_its_name(block):
    Path(re.match(r"# (\S+)\n", block)[1]).write_text(block)


def follow(page, shorter=SHORTER):
    """In the working directory. Commands whose tools are not installed are left out."""
    with ExitStack() as servers:
        ollama = None
        for language, block in blocks(page):
            if language == "python":
                exec(block, {})
            elif language == "yaml":
                save_under_its_name(block)
            else:
                for program, *words in commands(block):
                    if (program != "meshtune" or "gguf" in words) and not has_llama_cpp():
                        continue
                    if program == "meshtune":
                        assert main([*words, *shorter.get(words[0], ())]) == 0
                    elif program != "ollama":
                        subprocess.run([program, *words, "--threads", "1"], stdin=subprocess.DEVNULL, check=True)
                    elif shutil.which(program):
                        ollama = ollama or servers.enter_context(ollama_environment())
                        if words[0] == "run" and shorter:  # A model that knows nothing would never stop.
                            words = ["show", words[1]]
                        subprocess.run([program, *words], env=ollama, stdin=subprocess.DEVNULL, check=True)


@pytest.fixture
def beside_a_tiny_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer = llama_tokenizer()
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.save_pretrained(save_tiny_model("llama", tmp_path / MODEL, vocab_size=len(tokenizer)))  # A folder wins.


@pytest.mark.usefixtures("beside_a_tiny_model")
@pytest.mark.parametrize("page", sorted(GUIDES.glob("*.md")), ids=lambda page: page.stem)
def test_a_guide_runs_as_written(page, tmp_path):
    follow(page)
    assert all(Path(file).stat().st_size for file in RESULTS[page.stem])
    assert {json.loads(file.read_text())["step"] for file in tmp_path.glob("runs/*/final/training.json")} == {2}


def write_the_readers_files():
    numbers = range(10)
    for name in ("train.csv", "test.csv"):
        Path(name).write_text("text,category\n" + "".join(f"Card {n} in {name}?,lost\n" for n in numbers))
    pairs = [{"prompt": f"{n}?", "chosen": f"It is {n}.", "rejected": "No."} for n in numbers]
    Path("polite_pairs.json").write_text(json.dumps(pairs))
    write_rows(Path("chats.jsonl"), [{"prompt": f"{n}?", "completion": "Yes."} for n in numbers])
    write_rows(Path("problems.jsonl"), [{"prompt": f"{n}+1?", "answer": n + 1} for n in numbers])


def follow_first_example(page):
    """Runs its first block of commands, beside the YAML files before it and the README's."""
    for language, block in (*blocks(ROOT / "README.md", "yaml"), *blocks(page, "yaml", "bash")):
        if language == "bash":
            break
        save_under_its_name(block)
    for program, *words in commands(block):
        if "--nproc-per-node" not in words:  # Starting ranks would take too long.
            assert program == "meshtune" and main([*words, *BRIEFER.get(words[0], ())]) == 0


@pytest.mark.usefixtures("beside_a_tiny_model")
@pytest.mark.parametrize("page", FIRST_EXAMPLES)
def test_a_pages_first_example_runs_as_written(page):
    write_the_readers_files()
    follow_first_example(ROOT / page)
    assert Path(FIRST_EXAMPLES[page]).stat().st_size


def test_the_example_with_images_runs_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiny_vlm("idefics3", tmp_path / "HuggingFaceTB/SmolVLM-256M-Instruct")
    Image.new("RGB", (24, 16), "grey").save("cat.jpg")
    Path("photos.csv").write_text("file,name\ncat.jpg,cat\n")
    follow_first_example(ROOT / "docs/images.md")
    assert Path("runs/photos/final/model.safetensors").stat().st_size


@pytest.mark.usefixtures("beside_a_tiny_model")
def test_the_first_example_in_python_runs_as_written():
    names = {}
    exec(blocks(ROOT / "docs/python.md", "python")[0][1], names)
    assert "val_loss" in names["result"].metrics[-1]
