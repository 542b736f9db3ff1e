"""The guides' scripts, YAML files and commands, as their pages have them, on a tiny model."""

import json
import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from meshtune.cli import main
from tests.serving import has_llama_cpp, ollama_environment
from tests.tiny_models import save_tiny_model
from tests.tokenizers import llama_tokenizer

GUIDES = Path(__file__).parents[2] / "docs/guides"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# To save time, these are added to the pages' commands.
SHORTER = {"train": ["step_scheduler.max_steps=2"], "generate": ["--max-new-tokens=2"]}
RESULTS = {
    "classifier": ["answers.jsonl", "labels.jsonl", "runs/classifier/best/README.md"],
    "tool-calling": ["tools-model/model.safetensors"],
    "sft-dpo-serve": ["runs/dpo/final/adapter_model.safetensors", *["shop/model-q8_0.gguf"] * has_llama_cpp()],
}


def follow(page, shorter=SHORTER):
    """In the working directory. Commands whose tools are not installed are left out."""
    with ExitStack() as servers:
        ollama = None
        for language, block in re.findall(r"^```(\w+)\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE):
            if language == "python":
                exec(block, {})
            elif language == "yaml":
                Path(re.match(r"# (\S+)\n", block)[1]).write_text(block)
            else:
                for program, *words in map(shlex.split, block.splitlines()):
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


@pytest.mark.parametrize("page", sorted(GUIDES.glob("*.md")), ids=lambda page: page.stem)
def test_a_guide_runs_as_written(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer = llama_tokenizer()
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.save_pretrained(save_tiny_model("llama", tmp_path / MODEL, vocab_size=len(tokenizer)))  # A folder wins.
    follow(page)
    assert all(Path(file).stat().st_size for file in RESULTS[page.stem])
    assert {json.loads(file.read_text())["step"] for file in tmp_path.glob("runs/*/final/training.json")} == {2}
    links = re.findall(r"\]\(([^)#]+)", page.read_text())
    assert [link for link in links if not (GUIDES / link).is_file()] == []
