import errno
import os
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from meshtune.cli import main
from tests.harness import Job
from tests.ranks import run_on_ranks
from tests.tiny_models import save_tiny_model, write_rows
from tests.tokenizers import chat_tokenizer


def export(*words):
    return main(["export", *map(str, words)])


def refusal(capsys, *words):
    with pytest.raises(SystemExit) as exit_:
        export(*words)
    assert exit_.value.code == 2
    return capsys.readouterr().err


@pytest.mark.parametrize("model", ["llama", "mixtral", "gpt2"])
def test_a_sharded_checkpoint_exports_to_what_final_holds_without_the_source(tmp_path, model):
    job = Job.create(tmp_path, model)
    run_on_ranks(2, job.run, "distributed.tp_size=2 distributed.strategy=megatron_fsdp")
    shutil.rmtree(job.model)
    export(job.output / "checkpoints/step_3", "--output", tmp_path / "out")
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), job.final_weights(), rtol=0, atol=0)
    export(job.output / "final", "--output", tmp_path / "again")
    torch.testing.assert_close(load_file(tmp_path / "again/model.safetensors"), job.final_weights(), rtol=0, atol=0)
    export(job.output, "--output", tmp_path / "half", "--dtype", "bfloat16")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "half").dtype == torch.bfloat16


def test_the_export_has_the_chat_template_and_a_card_in_which_text_stays_text(job):
    tokenizer = chat_tokenizer()
    save_tiny_model("llama", job.model, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(job.model)
    write_rows(job.folder / "rows.jsonl", [{"prompt": "one", "completion": "two"}])
    job.run("dataset.system=```<b>")
    export(job.output, "-o", job.folder / "out")
    assert AutoTokenizer.from_pretrained(job.folder / "out").chat_template == tokenizer.chat_template
    card = (job.folder / "out/README.md").read_text()
    assert card.replace(f"{job.folder}/out", f"{job.output}/final") == (job.output / "final/README.md").read_text()
    assert yaml.safe_load(card.split("````yaml")[1].split("````")[0])["dataset"]["system"] == "```<b>"
    assert all(fact in card for fact in (str(job.model), "lr: 0.001", f"loss: {job.metrics()[-1]['loss']}"))


def test_mistakes_are_refused(job, capsys):
    job.run()
    assert "exists already" in refusal(capsys, job.output, "-o", job.model)
    assert "no LoRA adapter" in refusal(capsys, job.output, "-o", job.folder / "out", "--merge")
    assert "is no checkpoint" in refusal(capsys, job.model, "-o", job.folder / "out")


def test_merging_needs_the_very_base_model_wherever_it_is(job, capsys):
    job.run("peft.dim=2")
    moved = job.model.rename(job.folder / "moved")
    words = job.output, "-o", job.folder / "out", "--merge"
    assert "--base-model" in refusal(capsys, *words)
    assert "not the model" in refusal(capsys, *words, "--base-model", save_tiny_model("llama_biases", job.model))
    assert export(*words, "--base-model", moved) == 0


def test_a_folder_that_takes_no_file_is_refused_before_the_checkpoint_is_read(tmp_path, capsys, monkeypatch):
    def read_only(path, *_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), path)

    monkeypatch.setattr(os, "mkdir", read_only)
    assert f"--output: cannot write to {tmp_path}: Read-only" in refusal(capsys, tmp_path, "-o", tmp_path / "a/out")
