"""Every method, and the features that change how a model is held, on rows with images."""

import json

import pytest
import torch

from meshtune import load_config
from meshtune.components.data.batching import prefix_tree
from meshtune.components.data.sample import common_prefix
from meshtune.components.generation import draws
from meshtune.components.generation.requests import Decoding, Request
from meshtune.components.generation.sampler import LocalSampler
from meshtune.recipes.verify import verify
from tests import reference
from tests.tiny_vision import image_rows, save_tiny_vlm
from tests.unit_tests.vision.helpers import TRAINED, ImageJob, log_probs

LORA = "peft.dim=4"


def as_prompts(rows):
    return [{"prompt": row["messages"][:-1], "images": row["images"]} for row in rows]


def as_pairs(rows):
    wrong = [{"role": "assistant", "content": [{"type": "text", "text": "No idea."}]}]
    sides = [{"chosen": row["messages"][-1:], "rejected": wrong} for row in rows]
    return [prompt | replies for prompt, replies in zip(as_prompts(rows), sides, strict=True)]


def as_rated(rows):
    rated = [{"completion": row["messages"][-1:], "label": bool(index % 2)} for index, row in enumerate(rows)]
    return [prompt | reply for prompt, reply in zip(as_prompts(rows), rated, strict=True)]


def verifies(job, overrides):
    return verify(load_config(job.yaml, overrides.split()), steps=2)


def test_dpo_keeps_the_references_scores_of_equal_text_under_different_images_apart(tmp_path):
    pairs = as_pairs(image_rows(tmp_path / "images", 4))
    job = ImageJob.create(tmp_path, "qwen2_5_vl", pairs, batch_size=2)
    model, frozen = job.stock_model(), job.stock_model().requires_grad_(False)

    def dpo(model, pairs):
        margins = []
        for pair in pairs:
            chats = [job.inputs(pair | {"messages": pair["prompt"] + pair[side]}) for side in ("chosen", "rejected")]
            good, bad = ((log_probs(model, chat) - log_probs(frozen, chat)).double().sum() for chat in chats)
            margins.append(0.1 * (good - bad))
        return -torch.nn.functional.logsigmoid(torch.stack(margins)).mean(), {}

    found = job.trace(f"method.name=dpo {TRAINED}")
    expected = reference.train(model, job.batches, method=dpo)
    found.metrics = expected.metrics
    reference.assert_same_training(found, expected)


@pytest.mark.parametrize(
    ("family", "form", "overrides"),
    [
        ("llava", as_rated, "method.name=kto"),
        ("gemma3", as_pairs, "method.name=reward"),
        ("qwen3_vl", list, f"{LORA} peft.dropout=0.1 {TRAINED}"),
        ("gemma3", list, "model.overrides.text_config.attention_dropout=0.1"),
        ("idefics3", list, f"{LORA} quantization.load_in_4bit=true"),
        ("qwen2_5_vl", list, f"precision=bf16 {TRAINED}"),
    ],
)
def test_verify_passes(tmp_path, family, form, overrides):
    job = ImageJob.create(tmp_path, family, form(image_rows(tmp_path / "images", 6)), batch_size=3)
    assert verifies(job, overrides)


def test_verify_fails_if_two_images_are_taken_for_one(tmp_path, monkeypatch):
    job = ImageJob.create(tmp_path, "llava", image_rows(tmp_path / "images", 2))
    monkeypatch.setattr("meshtune.components.engine.miniature.Miniature.difference", lambda *_: None)
    monkeypatch.setattr(prefix_tree, "shared_length", lambda first, second, *_: common_prefix(first, second))
    assert not verifies(job, "")


def test_a_teacher_sees_the_images_too(tmp_path):
    job = ImageJob.create(tmp_path, "idefics3", image_rows(tmp_path / "images", 6), batch_size=3)
    save_tiny_vlm("idefics3", tmp_path / "teacher", num_hidden_layers=2)
    case = f"method.name=distill method.teacher={tmp_path / 'teacher'}"
    assert verifies(job, case)

    settings = json.loads((file := tmp_path / "teacher/processor_config.json").read_text())
    settings["image_processor"]["do_image_splitting"] = False
    file.write_text(json.dumps(settings))
    assert "method.teacher: its processor gives an image other tokens" in job.refusals([case])[0]


def test_grpo_trains_on_rollouts_with_their_images_and_refuses_what_would_not_see_them(tmp_path):
    job = ImageJob.create(tmp_path, "qwen3_vl", as_prompts(image_rows(tmp_path / "images", 4)), batch_size=2)
    (tmp_path / "reward.py").write_text(
        "def odd(completion_ids, **_):\n    return [sum(i) % 7 for i in completion_ids]"
    )
    case = f"method.name=grpo method.rewards=[{tmp_path}/reward.py:odd] method.num_generations=3"
    assert verifies(job, f"{case} method.beta=0.1 generation.max_new_tokens=4 {TRAINED}")
    assert "is not sent images" in job.refusals([f"{case} generation.vllm.url=http://localhost:1"])[0]


@pytest.mark.parametrize(("family", "is_flat"), [("gemma3", True), ("qwen3_vl", True), ("qwen2_5_vl", False)])
def test_the_sampler_draws_from_the_stock_models_probabilities(tmp_path, monkeypatch, family, is_flat):
    monkeypatch.setattr("meshtune.components.engine.probe.rope_depends_on_length", lambda *_: not is_flat)
    job = ImageJob.create(tmp_path, family)
    trainer, model = job.trainer(), job.stock_model()
    samples = trainer.batches[1]
    requests = [Request(one.input_ids[: one.prompt_length], 5, images=one.images) for one in samples]

    replies = LocalSampler(trainer.engine.replica).replies(requests, Decoding((), temperature=1))

    for row, request, reply in zip(job.rows, requests, replies, strict=False):
        inputs, length = job.inputs(row), len(request.prompt)
        after_prompt = {"input_ids": reply.ids, "labels": reply.ids, "attention_mask": [1] * 5}
        for key in [key for key, value in inputs.items() if value.shape == inputs["labels"].shape]:
            inputs[key] = torch.tensor([inputs[key][0, :length].tolist() + after_prompt.get(key, [0] * 5)])
        assert reply.log_probs == pytest.approx(log_probs(model, inputs).tolist(), abs=1e-4)


@pytest.mark.parametrize("is_flat", [True, False])
def test_a_rollout_may_have_the_token_of_an_image(tmp_path, monkeypatch, is_flat):
    monkeypatch.setattr("meshtune.components.engine.probe.rope_depends_on_length", lambda *_: not is_flat)
    job = ImageJob.create(tmp_path, "qwen2_5_vl", as_prompts(image_rows(tmp_path / "images", 1)), num_hidden_layers=2)
    token, draw = job.stock_model().config.image_token_id, draws.draw

    def often_that_token(logits, *given):
        tokens, _, entropies = draw(logits, *given)
        tokens = tokens.where(tokens % 2 == 0, token)
        return tokens, logits.log_softmax(1).gather(1, tokens[:, None])[:, 0], entropies

    monkeypatch.setattr(draws, "draw", often_that_token)
    (tmp_path / "reward.py").write_text(
        "def odd(completion_ids, **_):\n    return [sum(i) % 7 for i in completion_ids]"
    )
    case = f"method.name=grpo method.rewards=[{tmp_path}/reward.py:odd] method.num_generations=3"
    assert verifies(job, f"{case} generation.max_new_tokens=4")
