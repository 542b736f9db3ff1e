import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from meshtune import UserError, load_config
from meshtune.cli import main
from meshtune.components.run.best import best_of
from meshtune.recipes.evaluate import evaluate
from tests import reference
from tests.harness import Job
from tests.ranks import run_on_ranks
from tests.tiny_models import random_pairs, random_rows, write_rows
from tests.unit_tests.generation.helpers import NEW_TOKENS, STOPS, grpo_job, prompts, stock_greedy, with_stops
from tests.unit_tests.methods.helpers import CP, LORA, MEGATRON, PP, TP, with_method

METRIC = """
def size(completion_ids, **_):
    return [sum(ids) for ids in completion_ids]

def scripted(completions, trainer_state):
    return [[1, 2, 5, 3, 5, 4, 9, 0][trainer_state.global_step]] * len(completions)
"""


def validations(job):
    return job.metrics("val_loss")


def mixed_job(folder):
    """Two validation sets. In the second, the reply of every other row is what the model says."""
    job = with_stops(Job.create(folder))
    stock, asked = reference.load(job.model), [row["input_ids"] for row in prompts(6)]
    replies = [[30, 2] if index % 2 else stock_greedy(stock, ids, NEW_TOKENS, STOPS) for index, ids in enumerate(asked)]
    own = [
        {"input_ids": ids + reply, "labels": [-100] * len(ids) + reply}
        for ids, reply in zip(asked, replies, strict=True)
    ]
    sets = {"a.jsonl": [row for row in random_rows(9, seed=5) if row["labels"][0] == -100], "b.jsonl": own}
    paths = [{"path": str(write_rows(folder / name, rows))} for name, rows in sets.items()]
    (folder / "metric.py").write_text(METRIC)
    evaluation = {"metrics": ["exact_match", f"{folder}/metric.py:size"]}
    keys = {"validation_dataset": paths, "evaluation": evaluation, "generation": {"max_new_tokens": NEW_TOKENS}}
    job.yaml.write_text(job.yaml.read_text() + "".join(f"{key}: {value}\n" for key, value in keys.items()))
    return job, sets


@torch.no_grad()
def measured(model, sets):
    rows = [row for rows in sets.values() for row in rows]
    starts = [row["labels"].count(-100) for row in rows]
    replies = [
        stock_greedy(model, row["input_ids"][:start], NEW_TOKENS, STOPS)
        for row, start in zip(rows, starts, strict=True)
    ]

    def said(ids):
        return ids[: next((place for place, token in enumerate(ids) if token in STOPS), None)]

    right = sum(
        said(reply) == said(row["labels"][start:]) for reply, row, start in zip(replies, rows, starts, strict=True)
    )
    guesses = [model(torch.tensor([row["input_ids"]])).logits[0, :-1].argmax(1) for row in rows]
    hits = sum(
        (guess == torch.tensor(row["labels"][1:])).sum().item() for guess, row in zip(guesses, rows, strict=True)
    )
    return {
        "val_loss": reference.mean_loss(model, rows).item(),
        **{f"val_loss/{name}": reference.mean_loss(model, rows).item() for name, rows in sets.items()},
        "val_exact_match": right / len(rows),
        "val_size": sum(map(sum, replies)) / len(rows),
        "val_token_accuracy": hits / sum(len(row["labels"]) - start for row, start in zip(rows, starts, strict=True)),
        "val_completions/mean_length": sum(map(len, replies)) / len(rows),
        "val_completions/clipped_ratio": sum(reply[-1] not in STOPS for reply in replies) / len(rows),
    }


def by_file_name(metrics):
    """A dataset goes by its path."""
    return {
        "val_loss/" + key.rpartition("/")[2] if key.startswith("val_loss/") else key: value
        for key, value in metrics.items()
    }


def on_layouts(job, model, layouts):
    return [evaluate(str(model), load_config(job.yaml, layout.split())) for layout in layouts]


def test_a_run_and_the_command_give_the_numbers_of_stock_transformers(tmp_path, capsys):
    job, sets = mixed_job(tmp_path)
    job.run()
    first, last = validations(job)
    expected = [measured(reference.load(folder), sets) for folder in (job.model, job.output / "final")]
    assert expected[0]["val_exact_match"] > 0 < expected[0]["val_token_accuracy"]
    for line, step, numbers in zip((first, last), (0, 3), expected, strict=True):
        assert by_file_name(line) == pytest.approx({"step": step} | numbers, rel=1e-5)
    for model, numbers in [(job.model, expected[0]), (job.output, expected[1]), (job.output / "final", expected[1])]:
        assert main(["evaluate", str(model), "--config", str(job.yaml)]) == 0
        assert by_file_name(json.loads(capsys.readouterr().out)) == pytest.approx(numbers, rel=1e-5)
    for found in run_on_ranks(2, on_layouts, job, job.output / "checkpoints/step_3", [MEGATRON, TP, CP, PP])[0]:
        assert by_file_name(found) == pytest.approx(expected[1], rel=1e-5)


@pytest.mark.parametrize("adapters", ["", LORA], ids=["full", "lora"])
def test_the_best_step_and_the_patience_survive_a_resume(tmp_path, caplog, adapters):
    job, _ = mixed_job(tmp_path)
    keys = f"{adapters} evaluation.metrics={tmp_path}/metric.py:scripted evaluation.best_metric=scripted"
    keys += " evaluation.limit=1 evaluation.patience=3 step_scheduler.val_every_steps=1"
    keys += " checkpoint.keep_best=true checkpoint.keep_last=1"
    job.run(f"{keys} step_scheduler.max_steps=2")
    at_the_best = job.final_weights()
    shutil.rmtree(job.output / "best")
    job.run(f"{keys} step_scheduler.max_steps=3")
    job.run(f"{keys} step_scheduler.max_steps=7")
    assert [line["val_scripted"] for line in validations(job)] == [1, 2, 5, 3, 5, 4]
    assert job.checkpoint_names() == ["step_2", "step_5"]
    (file,) = job.output.glob("best/*.safetensors")
    torch.testing.assert_close(load_file(file), at_the_best, rtol=0, atol=0)
    assert sorted(path.name for path in file.parent.iterdir()) == sorted(
        path.name for path in job.output.glob("final/*")
    )
    assert "The best step is 2, with val_scripted 5." in caplog.text and "Stopped early: 3 validations" in caplog.text
    assert "2, with val_scripted 5" in (job.output / "report.html").read_text()
    found = evaluate(str(job.output / "best"), load_config(job.yaml, keys.split()))
    assert found["val_loss"] == pytest.approx(validations(job)[2]["val_loss"], rel=1e-5)

    job.run(f"{keys} step_scheduler.max_steps=7")
    assert "finished at step 5. Raise evaluation.patience" in caplog.text
    with pytest.raises(UserError, match="best step cannot be told"):
        job.run(f"{keys} step_scheduler.max_steps=7 evaluation.limit=2")
    job.run(f"{keys} step_scheduler.max_steps=7 evaluation.patience=4")
    assert json.loads((job.output / "best/training.json").read_text())["step"] == 6


def test_a_run_that_only_gets_worse_keeps_its_start_and_a_misspelt_metric_is_refused(tmp_path, caplog):
    job, _ = mixed_job(tmp_path)
    with pytest.raises(UserError, match=r"no val_exact\. Did you mean 'val_exact_match'"):
        job.run("evaluation.best_metric=exact")
    job.run("checkpoint.keep_best=true optimizer.lr=1")
    start, best = (load_file(folder / "model.safetensors") for folder in (job.model, job.output / "best"))
    torch.testing.assert_close(best, start, rtol=0, atol=0)
    assert "No step has a better val_loss" in caplog.text


def test_which_way_is_best():
    lines = [{"step": step, "val_loss/a": value, "val_glossary": value} for step, value in enumerate([2, 1, 3])]
    assert (best_of(lines, "val_loss/a"), best_of(lines, "val_glossary")) == ((1, 1, 1), (2, 3, 0))


def test_a_preference_run_is_evaluated_against_the_model_that_it_started_from(tmp_path):
    job = with_method(Job.create(tmp_path, rows=random_pairs(8), batch_size=4), name="dpo")
    sets = [{"path": str(write_rows(tmp_path / f"{seed}.jsonl", random_pairs(3, seed)))} for seed in (1, 2)]
    job.yaml.write_text(f"{job.yaml.read_text()}validation_dataset: {sets}\nevaluation: {{metrics: token_accuracy}}\n")
    job.run()
    line, models = validations(job)[-1], [reference.load(folder) for folder in (job.output / "final", job.model)]
    expected = reference.dpo_loss(models[0], random_pairs(3, 2), models[1])[0].item()
    assert by_file_name(line)["val_loss/2.jsonl"] == pytest.approx(expected, rel=1e-5) and "val_token_accuracy" in line
    for model in (job.output, job.output / "final"):
        assert {"step": 2} | evaluate(str(model), load_config(job.yaml)) == pytest.approx(line, rel=1e-5, abs=1e-6)


def test_grpo_is_validated_by_the_reward_of_greedy_replies(tmp_path):
    job = grpo_job(tmp_path)
    job.run(f"validation_dataset.path={write_rows(tmp_path / 'held_out.jsonl', prompts(4, seed=1))}")
    model, (line,) = reference.load(job.output / "final"), validations(job)
    rewards = [
        0.25
        if row["bonus"] is None
        else row["bonus"] + sum(stock_greedy(model, row["input_ids"], NEW_TOKENS, STOPS)) % 7 / 3
        for row in prompts(4, seed=1)
    ]
    assert line["val_reward"] == -line["val_loss"] == pytest.approx(sum(rewards) / 4)


def test_sampled_validation_averages_replies_that_only_the_weights_change(tmp_path):
    job = grpo_job(tmp_path)
    held_out = f"validation_dataset.path={write_rows(tmp_path / 'held_out.jsonl', prompts(2, seed=1))}"
    keys = f"{held_out} evaluation.num_generations=5"
    sampling = job.trainer(f"{keys} evaluation.temperature=1")
    first, again = (sampling.sampling.held_out_answers() for _ in range(2))
    assert [one.reply for one in first] == [one.reply for one in again]
    assert len({tuple(one.reply.ids) for one in first}) == 10
    rewards = [sum(one.reply.ids) % 7 / 3 for one in first[:5]] + [0.25] * 5
    assert sampling.validate()["reward"] == pytest.approx(sum(rewards) / 10)
    with pytest.raises(UserError, match="needs a temperature"):
        job.trainer(keys)


def evaluating(job, rows, **evaluation):
    path = write_rows(job.folder / "held_out.jsonl", rows)
    job.yaml.write_text(f"{job.yaml.read_text()}validation_dataset: {{path: {path}}}\nevaluation: {evaluation}\n")
    return job


def exchange(prompt, reply):
    return {"input_ids": [*prompt, *reply], "labels": [-100] * len(prompt) + [*reply]}


def test_a_long_reply_does_not_change_the_rope_of_its_batch(tmp_path):
    rope = {"rope_type": "longrope", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 32}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    rows = [exchange(range(20, 20 + length), [30]) for length in (4, 9, 29)]
    job = Job.create(tmp_path, rows=rows, rope_parameters=rope, max_position_embeddings=128)
    trainer = evaluating(job, rows, metrics="exact_match").trainer("generation.max_new_tokens=20")
    stock, stops = reference.load(job.model), trainer.sampling.speech.stop_ids
    assert trainer.engine.splitter.flat
    for answer in trainer.sampling.held_out_answers():
        assert answer.reply.ids == stock_greedy(stock, answer.question.ids.tolist(), 20, stops)


def test_only_rows_with_a_prompt_and_a_whole_reply_are_asked_and_count_towards_the_limit(tmp_path, caplog):
    document, unlabelled, cut = exchange([], [30, 31]), exchange([30, 31], []), exchange([30], range(40, 60))
    rows = [document, cut, unlabelled, exchange([30], [41]), exchange([31], [42, 43])]
    job = evaluating(Job.create(tmp_path), rows, metrics="exact_match", limit=2)
    held_out = job.trainer("validation_dataset.max_length=8").sampling.held_out
    assert [question.reference for _, question in held_out] == ["41", "42 43"]
    assert "1 of 5 rows, which reach max_length" in caplog.text and "2 of 5 rows, which are not" in caplog.text


def test_no_metric_is_lost_without_a_word(tmp_path, caplog):
    rows = [exchange([30], [41])]
    job = evaluating(Job.create(tmp_path), rows, metrics="exact_match", best_metric="exact_match", patience=9)
    (tmp_path / "own.py").write_text("def token_accuracy(completions): return [7]")
    keys = "generation.max_new_tokens=1 step_scheduler.max_steps"
    with pytest.raises(UserError, match="a function called token_accuracy"):
        job.run(f"{keys}=1 evaluation.metrics=[exact_match,{tmp_path}/own.py:token_accuracy]")
    job.run(f"{keys}=1")
    assert "set step_scheduler.val_every_steps" in caplog.text
    with pytest.raises(UserError, match="gives no val_exact_match"):
        job.run(f"{keys}=2 evaluation.metrics=token_f1")


def test_rewards_stay_comparable_without_an_evaluation_section(tmp_path):
    job = grpo_job(tmp_path)
    paths = [write_rows(tmp_path / f"{seed}.jsonl", prompts(2, seed)) for seed in (1, 2)]
    keys = f"validation_dataset.path={paths[0]} checkpoint.keep_best=true"
    job.run(f"{keys} step_scheduler.max_steps=1")
    other_rows = f"validation_dataset.path={paths[1]} evaluation.patience=2"
    for change in (f"{keys} generation.max_new_tokens=2", f"{keys} evaluation.limit=1", other_rows):
        with pytest.raises(UserError, match="best step cannot be told"):
            job.run(change)
    job.run(f"{keys} evaluation.patience=2")
