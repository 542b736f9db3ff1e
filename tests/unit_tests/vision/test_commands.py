"""A run with images, from its start to the commands that use its model."""

import json
import re

import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file
from transformers import LlavaForConditionalGeneration

import meshtune
from meshtune.cli import main
from meshtune.components.model.source import ModelSource
from meshtune.recipes.choices import corpus_of, settled_by_the_data
from meshtune.recipes.estimator import Estimator
from meshtune.recipes.evaluate import evaluate
from meshtune.recipes.finished_run import prompter_of
from tests.harness import Job, results
from tests.tiny_models import write_rows
from tests.tiny_vision import image_rows, stock_inputs, stock_processor
from tests.tokenizers import chat_tokenizer
from tests.unit_tests.vision.helpers import TRAINED, ImageJob, is_of_encoder, log_probs


def output_of(capsys, *arguments):
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 0
    return capsys.readouterr().out


def stock_reply(model, processor, row):
    chat = json.loads(json.dumps(row["messages"][:1]))
    chat[0]["content"][0]["path"] = row["images"][0]
    inputs = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    reply = model.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return processor.decode(reply, clean_up_tokenization_spaces=False).strip()


@pytest.mark.parametrize("lora", ["", "peft.dim=4"])
def test_stock_code_loads_the_result_with_the_runs_processor_and_the_commands_agree(
    tmp_path, capsys, monkeypatch, lora
):
    job = ImageJob.create(tmp_path, "idefics3")
    held_out = f"validation_dataset.path={tmp_path / 'rows.jsonl'}"
    run = meshtune.train(job.yaml, f"model.processor.do_image_splitting=false {held_out} {lora}".split())
    final, model = job.output / "final", run.load_model()
    processor = stock_processor(final)
    assert stock_processor(job.model).image_processor.do_image_splitting
    assert not processor.image_processor.do_image_splitting
    with torch.no_grad():
        loss = -torch.cat([log_probs(model, stock_inputs(processor, row)) for row in job.rows]).mean().item()
    assert run.metrics[-1]["val_loss"] == pytest.approx(loss, rel=1e-5)

    evaluated = output_of(capsys, "evaluate", final, "--config", job.yaml, held_out)
    assert json.loads(evaluated)["val_loss"] == pytest.approx(loss, rel=1e-5)

    saved = meshtune.load_config(job.output / "config.yaml").model
    assert saved.processor is not None and saved.freeze is not None, "generate would take it for a run on text"
    question = "--prompt", "What is that?", "--image", job.rows[0]["images"][0], "--max-new-tokens", 4
    answer = output_of(capsys, "generate", job.output, *question)
    assert re.sub(r"[^ -~]|\\x..", "", answer) == re.sub("[^ -~]", "", stock_reply(model, processor, job.rows[0]))

    output_of(capsys, "export", job.output, "-o", tmp_path / "export", *["--merge"] * bool(lora))
    merged = job.stock_model(tmp_path / "export")
    inputs = stock_inputs(stock_processor(tmp_path / "export"), job.rows[5])
    torch.testing.assert_close(log_probs(merged, inputs), log_probs(model, inputs), atol=1e-4, rtol=0)
    before, after = (load_file(folder / "model.safetensors") for folder in (job.model, tmp_path / "export"))
    assert all(torch.equal(before[name], after[name]) for name in before if is_of_encoder(name))
    assert not any(torch.equal(before[name], after[name]) for name in before if "connector" in name)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "image.png").symlink_to(job.rows[0]["images"][0])
    names = {}
    exec(re.search(r"```python\n(.*?)```", (final / "README.md").read_text(), re.S)[1], names)
    assert "pixel_values" in names["inputs"] and len(names["reply"])


def test_rows_given_in_python_may_hold_the_images_themselves(tmp_path):
    job = ImageJob.create(tmp_path, "llava", image_rows(tmp_path / "images", 2))
    rows = [row | {"images": list(map(Image.open, row["images"]))} for row in job.rows]
    run = meshtune.train(yaml.safe_load(job.yaml.read_text()) | {"dataset": rows})
    assert run.metrics[0]["loss"] == pytest.approx(job.expected().losses[0], rel=1e-5)


def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path):
    job = ImageJob.create(tmp_path, "qwen3_vl", batch_size=4)
    job.run("step_scheduler.ckpt_every_steps=1")
    other = tmp_path / "resumed"
    job.run(f"output_dir={other} checkpoint.restore_from={job.output / 'checkpoints/step_2'}")
    assert results(job, other) == results(job)


def test_text_alone_trains_an_image_model_and_leaves_its_tower_as_it_is(tmp_path):
    rows = [row | {"images": []} for row in image_rows(tmp_path / "images", 5)[3:]]
    job = ImageJob.create(tmp_path, "qwen2_5_vl", rows)
    trace = job.trace(TRAINED)
    assert all("language_model" in name or "lm_head" in name for name in trace.final)
    assert trace.losses == pytest.approx(job.expected().losses, rel=1e-5)


def test_plan_counts_the_towers_activations(tmp_path):
    job = ImageJob.create(tmp_path, "llava")
    configs = [meshtune.load_config(job.yaml, case.split()) for case in ("", TRAINED)]
    frozen, trained = (Estimator(config, "cpu").estimate(config, 1, 1).memory for config in configs)
    assert trained.activations > frozen.activations and trained.optimizer > frozen.optimizer


def test_refusals_name_the_cause(tmp_path):
    job = ImageJob.create(tmp_path / "images", "llava")
    (message,) = job.refusals(["model.processor.do_resiez=false"])
    assert "model.processor.do_resiez" in message and "do_resize" in message
    assert "cannot take the images" in job.refusals(["model.processor.patch_size=2"])[0]

    of_text = Job.create(tmp_path, rows=[], vocab_size=384)
    chat_tokenizer().save_pretrained(of_text.model)
    write_rows(tmp_path / "rows.jsonl", job.rows)
    (message,) = of_text.refusals([""])
    assert "rows.jsonl:1" in message and "takes no images" in message

    (job.model / "processor_config.json").unlink()
    with pytest.raises(meshtune.UserError, match="no processor files"):
        ModelSource.open(meshtune.load_config(job.yaml).model).for_images()


def test_a_model_that_sees_later_tokens_or_reads_images_by_cross_attention_is_refused(tmp_path, monkeypatch):
    job, forward = ImageJob.create(tmp_path, "llava"), LlavaForConditionalGeneration.forward

    def looking_ahead(self, input_ids, **inputs):
        output = forward(self, input_ids, **inputs)
        output.logits = output.logits + input_ids[0, -1]
        return output

    monkeypatch.setattr(LlavaForConditionalGeneration, "forward", looking_ahead)
    assert "does not predict each token from those before" in job.refusals([""])[0]

    config = job.model / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"cross_attention_layers": [0]}))
    assert "reads images by cross-attention" in job.refusals([""])[0]


def of_text_alone(job):
    """The override for rows that have no image."""
    rows = [{"messages": row["messages"]} for row in image_rows(job.folder / "images", 5)[3:]]
    return f"dataset.path={write_rows(job.folder / 'text.jsonl', rows)}"


def test_a_run_without_its_tower_is_not_evaluated_on_images(tmp_path):
    job = ImageJob.create(tmp_path, "qwen3_5", image_rows(tmp_path / "images", 1))
    job.run(of_text_alone(job))
    config = meshtune.load_config(job.yaml, [f"validation_dataset.path={tmp_path / 'rows.jsonl'}"])
    with pytest.raises(meshtune.UserError, match="without its vision tower"):
        evaluate(str(job.output), config)


def test_an_adapter_says_whether_the_model_has_its_tower(tmp_path):
    def opened(job, overrides=""):
        named = f"model.pretrained_model_name_or_path={job.output} {overrides}"
        return ModelSource.open(meshtune.load_config(job.yaml, named.split()).model)

    of_tower, of_text, of_one_class = (
        ImageJob.create(tmp_path / name, family, image_rows(tmp_path / "images", 1), num_hidden_layers=2)
        for name, family in {"tower": "qwen3_5", "text": "qwen3_5", "same": "gemma3"}.items()
    )
    of_tower.run(f"peft.target_modules=[qkv] {TRAINED}")
    assert opened(of_tower).for_images().has_tower

    of_text.run(f"peft.dim=4 {of_text_alone(of_text)}")
    with pytest.raises(meshtune.UserError, match="without its vision tower"):
        opened(of_text, "model.processor={}")

    # Otherwise the next run on text would save a `model.processor`, and could not be exported as GGUF.
    of_one_class.run(f"peft.dim=4 {of_text_alone(of_one_class)}")
    assert not opened(of_one_class).has_tower


def test_a_setting_that_the_processor_would_ignore_is_refused(tmp_path):
    job = ImageJob.create(tmp_path, "gemma3")
    (message,) = job.refusals(["model.processor.do_pan_and_scan=true"])
    assert "model.processor.do_pan_and_scan" in message and "always uses False" in message


@pytest.mark.parametrize(("family", "key"), [("llava", "dataset"), ("gemma3", "validation_dataset")])
def test_a_dataset_and_a_prompt_without_images_have_the_tokens_of_the_processor_too(tmp_path, family, key):
    """LLaVA always has its tower, and Gemma 3 gets it from the images in the other dataset."""
    job = ImageJob.create(tmp_path, family)
    template = job.model / "chat_template.jinja"
    template.write_text(template.read_text().replace("{{ bos_token }}", ""))
    config = meshtune.load_config(job.yaml, [of_text_alone(job).replace("dataset", key, 1)])
    corpus = corpus_of(config, source := ModelSource.open(config.model))
    sample, expected = corpus.parts[-1].store[0], job.inputs(job.rows[3])["input_ids"][0].tolist()
    assert sample.input_ids.tolist() == expected and expected[0] == source.tokenizer.bos_token_id

    saved, _ = settled_by_the_data(config, source, corpus)
    prompter = prompter_of(saved, source.tokenizer)
    question = prompter.user_turn(job.rows[3]["messages"][0]["content"][0]["text"])
    assert prompter.prompt([question]).ids == expected[: sample.prompt_length]


def test_a_model_of_text_saves_no_processor(tmp_path):
    assert Job.create(tmp_path).trainer("model.processor={}").config.model.processor is None


def test_images_in_validation_alone_leave_the_projector_as_it_is(tmp_path):
    job = ImageJob.create(tmp_path, "llava", image_rows(tmp_path / "images", 1), num_hidden_layers=2)
    trainer = job.trainer(f"{of_text_alone(job)} validation_dataset.path={tmp_path / 'rows.jsonl'}")
    assert trainer.engine.sharder.trained_names == job.trainer(of_text_alone(job)).engine.sharder.trained_names
