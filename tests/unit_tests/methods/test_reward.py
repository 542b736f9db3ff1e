import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import meshtune
from meshtune import UserError, load_config
from meshtune.cli import main
from meshtune.recipes.verify import verify
from tests import reference
from tests.harness import Job, results
from tests.ranks import run_on_ranks
from tests.tiny_models import write_rows
from tests.tokenizers import plain_tokenizer
from tests.unit_tests.data.helpers import load, samples_of, write_jsonl
from tests.unit_tests.methods.helpers import (
    LORA,
    PP,
    TEXT_PAIRS,
    TP,
    assert_trl_agrees,
    expected_reward_training,
    reward_job,
    text_job,
    trl_arguments,
)


@pytest.mark.parametrize("model", ["gpt2", "gpt_neox", "gemma2", "mixtral", "qwen3_next"])
def test_other_families_and_the_plain_path(tmp_path, caplog, model):
    job = reward_job(tmp_path, model)
    found = job.trace("step_scheduler.token_budget=14")
    reference.assert_same_training(found, expected_reward_training(job, found))
    assert "extra tensor" not in caplog.text and ("Plain path" in caplog.text) == (model == "qwen3_next")


def test_the_head_comes_from_the_seed_or_from_the_source(tmp_path):
    job = reward_job(tmp_path)
    first, same, other = (job.trainer(f"seed={seed}").engine.sharder.whole("score.weight") for seed in (1, 1, 2))
    assert torch.equal(first, same) and not torch.equal(first, other) and 0.01 < first.std() < 0.03
    reference.load_classifier(job.model, 3 * other).save_pretrained(tmp_path / "own")
    own = job.trainer(f"model.pretrained_model_name_or_path={tmp_path}/own")
    assert torch.equal(own.engine.sharder.whole("score.weight"), 3 * other)
    AutoModelForSequenceClassification.from_pretrained(job.model, num_labels=3).save_pretrained(tmp_path / "three")
    (message,) = job.refusals([f"model.pretrained_model_name_or_path={tmp_path}/three"])
    assert "a classifier of 3 labels" in message


def padded_scores(folder, rows):
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=-1)
    return model(input_ids=ids.where(ids >= 0, model.config.pad_token_id), attention_mask=ids >= 0).logits[:, 0]


def in_stages(job, keys):
    job.run(f"{keys} step_scheduler.max_steps=1")
    job.run(f"{keys} {TP}")
    job.run(f"{keys} {PP} output_dir={job.folder}/straight")


@pytest.mark.parametrize("case", ["", LORA])
def test_final_gives_the_scores_that_training_saw_in_a_padded_batch(tmp_path, case):
    """From a bf16 source, with a sample that ends in its padding token, and after a resume on another layout."""
    job = reward_job(tmp_path, dtype=torch.bfloat16)
    run_on_ranks(2, in_stages, job, f"{case} validation_dataset.path={tmp_path}/rows.jsonl")
    assert main(["export", str(job.output), "-o", str(tmp_path / "export"), *["--merge"] * bool(case)]) == 0
    rows, logged = [pair["chosen"]["input_ids"] for pair in job.rows], job.metrics("val_loss")[-1]
    scores = padded_scores(job.output / "final", rows)
    assert scores.mean().item() == pytest.approx(logged["val_rewards/chosen"], abs=1e-5)
    loss, _ = reference.reward_loss(reference.load_classifier(job.output / "final"), job.rows)
    assert loss.item() == pytest.approx(logged["val_loss"], rel=1e-5)
    for other in ("export", "straight/final"):
        torch.testing.assert_close(padded_scores(tmp_path / other, rows), scores, atol=1e-4, rtol=0)
    if case:
        assert main(["export", str(job.output), "-o", str(tmp_path / "adapter")]) == 0
        adapted = peft.PeftModel.from_pretrained(reference.load_classifier(job.model), tmp_path / "adapter")
        assert [reference.reward_of(adapted, row).item() for row in rows] == pytest.approx(scores.tolist(), abs=1e-5)


def test_it_resumes_to_the_bit_and_has_verify_plan_and_data(tmp_path, capsys):
    job = reward_job(tmp_path)
    for keys in (f"output_dir={tmp_path}/straight", "step_scheduler.max_steps=1", ""):
        job.run(keys)
    assert results(job) == results(job, tmp_path / "straight")
    for case in ("", LORA, "precision=bf16"):
        assert verify(load_config(job.yaml, case.split()))
    assert main(["plan", "-c", str(job.yaml), "--world-size", "2"]) == main(["data", "-c", str(job.yaml)]) == 0
    assert "rows.jsonl:2, chosen by a margin of 0.25" in capsys.readouterr().out


@pytest.mark.parametrize("has_bos", [True, False])
def test_where_the_end_token_is_the_padding_stock_code_and_the_command_score_alike(tmp_path, capsys, has_bos):
    job, tokenizer = text_job(tmp_path, TEXT_PAIRS), plain_tokenizer(adds_bos=has_bos)
    if not has_bos:  # As in GPT-2, there is then no other special token to pad with.
        tokenizer.save_pretrained(job.model)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            text = (job.model / name).read_text().replace('"bos_token": "<|bos|>",', "")
            (job.model / name).write_text(text.replace('"special": true', '"special": false', 1))
    result = meshtune.train(job.yaml, ["method=reward", f"validation_dataset.path={tmp_path}/rows.jsonl"])
    texts = [pair["prompt"] + pair["chosen"] + "<|eos|>" for pair in TEXT_PAIRS]
    inputs = AutoTokenizer.from_pretrained(job.output / "final")(texts, padding=True, return_tensors="pt")
    assert inputs["input_ids"][inputs["attention_mask"] == 1].tolist() == sum(tokenizer(texts)["input_ids"], [])  # noqa: RUF017
    scores = result.load_model()(**inputs).logits[:, 0].tolist()
    assert sum(scores) / len(scores) == pytest.approx(result.metrics[-1]["val_rewards/chosen"], abs=1e-5)

    chats = write_rows(
        tmp_path / "chats.jsonl",
        [{"prompt": p["prompt"], "completion": p["chosen"], "label": False} for p in TEXT_PAIRS],
    )
    for file, key in ((chats, "score"), (tmp_path / "rows.jsonl", "chosen")):
        capsys.readouterr()
        assert main(["score", str(job.output), str(file)]) == 0
        lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
        assert [line[key] for line in lines] == pytest.approx(scores, abs=1e-5) and lines[1]["row"] == 2
    with pytest.raises(SystemExit, match="2"):
        main(["generate", str(job.output), "--prompt", "Hello"])
    assert "Use `meshtune score`" in capsys.readouterr().err


def test_score_keeps_the_runs_prompt_and_gives_each_row_one_line(tmp_path, capsys):
    rows = [{"q": pair["prompt"], "good": pair["chosen"], "bad": pair["rejected"], "gap": 1} for pair in TEXT_PAIRS[:3]]
    job = text_job(tmp_path, rows)
    keys = [
        "dataset.prompt='Rate: {q}'",
        "dataset.chosen='{good}'",
        "dataset.rejected='{bad}'",
        "dataset.margin='{gap}'",
    ]
    model = meshtune.train(
        job.yaml, ["method=reward", *keys, "model.overrides.max_position_embeddings=64"]
    ).load_model()
    texts = [f"Rate: {row['q']}{row['good']}<|eos|>" for row in rows]
    expected = [reference.reward_of(model, ids).item() for ids in plain_tokenizer(adds_bos=True)(texts)["input_ids"]]
    rows[1:1] = [rows[0] | {"good": ""}, rows[0] | {"good": "tea " * 70}]
    for key, columns in (
        ("chosen", {"good": "good", "bad": "bad"}),
        ("score", {"good": "good"}),
        ("score", {"completion": "good"}),
    ):
        others = [{"q": row["q"], "label": 0} | {name: row[own] for name, own in columns.items()} for row in rows]
        capsys.readouterr()
        assert main(["score", str(job.output), str(write_rows(tmp_path / "other.jsonl", others))]) == 0
        found = [json.loads(line)[key] for line in capsys.readouterr().out.splitlines()]
        assert found == pytest.approx([expected[0], None, None, *expected[1:]], abs=1e-5)


def test_a_tied_source_may_hold_its_embedding_under_the_heads_name(tmp_path, caplog):
    job = reward_job(tmp_path)
    weights = load_file(job.model / "model.safetensors")
    weights["lm_head.weight"] = embedding = weights.pop("model.embed_tokens.weight").clone()
    save_file({name: weight.clone() for name, weight in weights.items()}, job.model / "model.safetensors")
    assert torch.equal(job.trainer().engine.sharder.whole("model.embed_tokens.weight"), embedding)
    assert verify(load_config(job.yaml), steps=1, layers=1) and "extra tensor" not in caplog.text


def test_trl_trains_the_same_model(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    rows = [pair | {"margin": n / 8} for n, pair in enumerate(TEXT_PAIRS)]
    job, tokenizer = text_job(tmp_path, rows), plain_tokenizer(adds_bos=True)
    reference.load_classifier(job.model).save_pretrained(job.model)
    tokenizer.pad_token = "<|bos|>"  # With the end token as padding, TRL would score the token before it.
    arguments, dataset = trl.RewardConfig(**trl_arguments(job)), datasets.Dataset.from_list(rows)
    theirs = trl.RewardTrainer(str(job.model), args=arguments, train_dataset=dataset, processing_class=tokenizer)
    assert_trl_agrees(job, "method.name=reward", theirs)


def test_margins_and_pairs_that_are_too_long(tmp_path, caplog):
    rows = [pair | {"gap": gap} for pair, gap in zip(TEXT_PAIRS[:3], ("1.5", "", -2), strict=True)]
    path = write_jsonl(tmp_path / "d.jsonl", [*rows, rows[0] | {"chosen": "tea " * 50}])
    samples = samples_of(load(path, pairs=True, rating="margin", margin="{gap}", max_length=60).train)
    assert [sample.rating for sample in samples[::2]] == [1.5, 0, -2] and "1 of 4 rows are dropped" in caplog.text
    with pytest.raises(UserError, match="the margin should be a number, but is 'wide'"):
        load(write_jsonl(path, [rows[0] | {"margin": "wide"}]), pairs=True, rating="margin")


def test_what_cannot_be_a_reward_model_is_refused_by_name(tmp_path):
    job = reward_job(tmp_path, "mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    assert "output_router_logits=false" in job.refusals([""])[0]
    job = Job.create(tmp_path, "cohere", job.rows)
    assert "no such class for 'cohere'" in job.refusals(["method.name=reward"])[0]
