import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from meshtune import FinetuneRecipe, UserError, load_config
from meshtune.components.checkpoint import export
from meshtune.components.errors import RunError
from tests import reference
from tests.harness import Job
from tests.ranks import run_on_ranks
from tests.tiny_models import random_rows, save_tiny_model, write_rows
from tests.tokenizers import chat_tokenizer


def test_metrics_are_the_references_and_the_saved_config_repeats_the_run(job):
    job.run()
    expected, metrics = job.expected(), job.metrics()
    assert [line["loss"] for line in metrics] == pytest.approx(expected.losses, rel=1e-5)
    assert [line["grad_norm"] for line in metrics] == pytest.approx(expected.norms, rel=1e-5)
    for step, (line, rows) in enumerate(zip(metrics, job.batches, strict=True), start=1):
        assert (line["step"], line["epoch"], line["lr"]) == (step, 1, 1e-3)
        assert line["num_tokens"] == sum(len(row["input_ids"]) for row in rows)
        assert line["num_label_tokens"] == sum(label != -100 for row in rows for label in row["labels"][1:])
        assert line["tokens_per_second"] == pytest.approx(line["num_tokens"] / line["step_seconds"])
        assert 0.1 < line["peak_memory_gib"] < 20

    again = job.folder / "again"
    recipe = FinetuneRecipe(load_config(job.output / "config.yaml", [f"output_dir={again}"]))
    recipe.setup()
    recipe.run_train_validation_loop()
    assert [line["loss"] for line in job.metrics(output=again)] == [line["loss"] for line in metrics]


@pytest.mark.parametrize("model", ["llama", "mixtral", "gpt2"])
@pytest.mark.parametrize("world_size", [1, 2])
def test_final_is_the_trained_model_under_the_sources_keys(tmp_path, model, world_size):
    job = Job.create(tmp_path, model)
    run_on_ranks(world_size, job.run)
    found = reference.Trace(final=dict(reference.load(job.output / "final").named_parameters()))
    assert reference.update_error(found, job.expected()) < reference.UPDATE_TOLERANCE
    stored, source = (load_file(folder / "model.safetensors") for folder in (job.output / "final", job.model))
    assert stored.keys() == source.keys()


def test_final_has_the_sources_dtype_and_can_span_files(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_FILE_BYTES", (1, 50_000))
    job = Job.create(tmp_path, "mixtral", dtype=torch.bfloat16)
    job.run("optimizer.lr=0")
    assert len(list((job.output / "final").glob("*.safetensors"))) > 2
    found, source = (AutoModelForCausalLM.from_pretrained(folder) for folder in (job.output / "final", job.model))
    assert found.dtype == torch.bfloat16
    torch.testing.assert_close(found.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_an_overfit_chat_model_stops_from_its_exported_folder_alone(tmp_path):
    job, tokenizer = Job.create(tmp_path), chat_tokenizer()
    template, tokenizer.chat_template = tokenizer.chat_template, None
    (tmp_path / "template.jinja").write_text(template)
    tokenizer.pad_token = tokenizer.eos_token
    save_tiny_model("llama", job.model, vocab_size=len(tokenizer), eos_token_id=len(tokenizer) - 1)
    tokenizer.save_pretrained(job.model)
    answers = {"one": "a cat", "two and more": "no"}
    write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt, "completion": reply} for prompt, reply in answers.items()])
    job.run(f"dataset.chat_template={tmp_path}/template.jinja step_scheduler.max_steps=80 optimizer.lr=1e-2")

    final = job.output / "final"
    tokenizer, model = AutoTokenizer.from_pretrained(final), AutoModelForCausalLM.from_pretrained(final)
    assert tokenizer.chat_template == template
    for prompt, reply in answers.items():
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=30)[0, inputs["input_ids"].shape[1] :].tolist()
        assert tokenizer.decode(output[:-1]) == reply
        assert output[-1] in GenerationConfig.from_pretrained(final).eos_token_id


def test_a_step_without_labels_warns_and_changes_nothing(tmp_path, caplog):
    rows = random_rows(3)
    rows[1]["labels"] = [-100] * len(rows[1]["labels"])
    job = Job.create(tmp_path, rows=rows, batch_size=1)
    job.run()
    assert "Step 2 has no labelled token" in caplog.text
    assert job.metrics()[1]["num_label_tokens"] == 0
    found = reference.Trace(final=dict(reference.load(job.output / "final").named_parameters()))
    expected = reference.train(reference.load(job.model), [rows[:1], rows[2:]])
    assert reference.update_error(found, expected) < reference.UPDATE_TOLERANCE


def test_a_non_finite_loss_stops_before_the_weights_and_names_the_rows(tmp_path):
    job = Job.create(tmp_path, "qwen3", rows=[{"input_ids": [3, 4, 5]}, {"input_ids": [3, 9, 5]}], batch_size=1)
    model = reference.load(job.model)
    model.model.embed_tokens.weight.data[9] = torch.inf
    model.save_pretrained(job.model)
    with pytest.raises(RunError, match=r"Step 2 has loss nan.*rows\.jsonl:2"):
        job.run()
    assert len(job.metrics()) == 1
    assert not (job.output / "final").exists()


def test_max_time_ends_the_run_with_a_model(job):
    job.run("step_scheduler.max_time=1e-3")
    assert len(job.metrics()) == 1
    assert (job.output / "final" / "model.safetensors").exists()


def test_dropout_is_announced_once(job, caplog):
    job.run("model.overrides.attention_dropout=0.1")
    assert caplog.text.count("Dropout is on (attention_dropout=0.1)") == 1


def test_samples_beyond_learnt_positions_are_refused(tmp_path):
    with pytest.raises(UserError, match="max_length=20"):
        Job.create(tmp_path, "gpt2", n_positions=20).run()


def test_an_earlier_run_is_replaced_only_when_asked_and_only_by_one_that_starts(job):
    job.run()
    (job.output / "notes.txt").write_text("mine")
    before = job.metrics()
    with pytest.raises(UserError, match="--overwrite"):
        job.run("seed=1")
    shutil.rmtree(job.output / "checkpoints")
    with pytest.raises(UserError, match="final exists already"):
        job.run()
    with pytest.raises(UserError, match="absent"):
        job.run("overwrite=true dataset.path=absent.jsonl")
    assert job.metrics() == before
    job.run("overwrite=true step_scheduler.max_steps=1")
    assert len(job.metrics()) == 1
    assert (job.output / "notes.txt").read_text() == "mine"


def test_a_users_own_config_in_the_output_folder_is_not_overwritten(job):
    job.output.mkdir()
    (job.output / "config.yaml").write_text("# mine")
    with pytest.raises(UserError, match=r"config\.yaml exists"):
        job.run()


def test_two_live_runs_cannot_share_a_folder(job):
    first = FinetuneRecipe(load_config(job.yaml))
    first.setup()
    with pytest.raises(UserError, match="another run"):
        job.run("overwrite=true")
    first.run_train_validation_loop()
