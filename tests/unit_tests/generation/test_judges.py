import json
import re

import numpy as np
import pytest

from meshtune import UserError, load_config
from meshtune.components.config.importing import import_target
from meshtune.components.config.method import GrpoConfig
from meshtune.components.generation import metrics
from meshtune.components.generation.questions import Speech
from meshtune.components.methods.advantages import advantages
from meshtune.components.model.source import ModelSource
from meshtune.recipes.choices import corpus_of
from meshtune.recipes.sampling import Sampling
from tests import reference
from tests.ranks import run_on_ranks
from tests.tiny_models import save_tiny_model, write_rows
from tests.tokenizers import chat_tokenizer, plain_tokenizer
from tests.unit_tests.generation.helpers import grpo_job, stored_rollouts

FUNCTIONS = """
import asyncio, decimal, sys, numpy
calls = []

async def noting(prompts, completions, completion_ids, log_metric, log_extra, **others):
    await asyncio.sleep(0)
    calls.append((prompts, completions, completion_ids, others))
    log_metric("loss", 3)
    log_extra("seen", [object] * len(prompts))
    return [None if level == 2 else len(ids) for ids, level in zip(completion_ids, others["level"])]

def raising(level):
    return [1 / (one - 2) for one in level]

def in_groups(level):
    return [1 / (one - 2) for group in numpy.reshape(level, (-1, 4)).tolist() for one in group]

def in_batches(level):
    return raising(numpy.reshape(level, 8).tolist())

def huge(level):
    return [10**5000] * len(level)

def exact(level, log_extra):
    log_extra("level", numpy.array(level))
    log_extra("short", [1])
    return [decimal.Decimal(one) / 4 for one in level]

def hinted(**columns):
    return columns["hint"]

def abstaining(level):
    return [None] * len(level)

def exiting(level):
    sys.exit(0)

def short(level):
    return [1]

def nothing(level):
    pass

def not_a_number(level):
    return [float("nan") if one == 2 else 0 for one in level]

def text(level):
    return ["1"] * len(level)

def misspelt(levle):
    return []
"""
CHAT = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "Hello world"}]


@pytest.mark.parametrize(
    ("name", "reply", "reference", "expected"),
    [
        ("exact_match", " one\n", "one", 1),
        ("exact_match", "One", "one", 0),
        ("final_number", "3 + 4 = 7.", "7", 1),
        ("final_number", "It is $1,234.50", "So 2 * 617.25 #### 1234.5", 1),
        ("final_number", "7, or 8", "7", 0),
        ("final_number", "11-4", "4", 1),
        ("final_number", "x = -4", "4", 0),
        ("final_number", "1,2,3", "3", 1),
        ("final_number", "about .5", "0.5", 1),
        ("final_number", "0.00001", "1e-05", 1),
        ("final_number", "5", "1e-05", 0),
        ("final_number", "1e" + "9" * 30, "1", 0),
        ("final_number", "seven", "7", 0),
        ("token_f1", "The big, red cat!", "a red dog", 0.4),
        ("token_f1", "", "cat", 0),
        ("valid_json", ' {"a": [1]} ', "", 1),
        ("valid_json", "[NaN]", "", 0),
        ("valid_json", "__import__('os')", "", 0),
        pytest.param("valid_json", "[" * 10**5, "", 0, id="deep"),
    ],
)
def test_built_in_metrics(name, reply, reference, expected):
    assert metrics.OF_A_REPLY[name](reply, reference) == pytest.approx(expected)


def test_macro_f1_is_a_mean_over_the_references_labels():
    assert metrics.macro_f1(["a", "a", "b", "?", "a"], ["a", "b", "b", "c", "a"]) == pytest.approx(
        (0.8 + 2 / 3 + 0) / 3
    )


def test_a_rollout_without_a_reward_counts_in_no_baseline():
    rewards = np.array([1, np.nan, 3, *[np.nan] * 3, 0.1, 0.1, 0.1, 5, np.nan, np.nan])
    found, logged = advantages(rewards, GrpoConfig(rewards="exact_match", num_generations=3))
    assert found[:3] == pytest.approx(np.array([-1, 0, 1]) / (2**0.5 + 1e-4)) and not found[3:].any()
    assert logged["frac_reward_zero_std"] == 0.75


def text_job(folder, rows, tokenizer=chat_tokenizer):
    job = grpo_job(folder, rows=rows, vocab_size=384)
    tokenizer().save_pretrained(job.model)
    (folder / "own.py").write_text(FUNCTIONS)
    return job


def test_a_function_is_called_as_trl_calls_it(tmp_path):
    rows = [{"prompt": CHAT, "level": 1}, {"prompt": "<b>Thank you", "level": 2, "hint": {"a": [1]}}]
    job, name = text_job(tmp_path, rows), f"{tmp_path}/own.py:noting"
    job.run(f"method.rewards={name} method.num_generations=2")
    ((prompts, completions, ids, others),) = import_target(f"{tmp_path}/own.py:calls", "")
    texts = chat_tokenizer().batch_decode([one[:-1] if one[-1] < 20 else one for one in ids], skip_special_tokens=True)
    assert prompts == [CHAT] * 2 + ["<b>Thank you"] * 2
    assert completions == [*([{"role": "assistant", "content": text}] for text in texts[:2]), *texts[2:]]
    assert vars(others.pop("trainer_state")) == {"global_step": 0, "max_steps": 1, "epoch": 0}
    assert others == {"level": [1, 1, 2, 2], "hint": [None, None, {"a": [1]}, {"a": [1]}]}
    ((first, *_, last),) = stored_rollouts(job)
    assert (first["reward"], last["reward"], last["advantage"]) == (len(ids[0]), None, 0)
    assert first["extra/seen"] == "<class 'object'>" and job.metrics()[0]["extra/loss"] == 3
    assert "<b>" not in (job.output / "report.html").read_text()


def test_a_fault_names_the_function_and_the_row(tmp_path):
    job = text_job(tmp_path, [{"prompt": "Hello", "level": level} for level in (1, 2)])
    faults = {
        "raising": r"failed on rows.jsonl:2 \(ZeroDivisionError",
        "in_groups": r"failed on rows.jsonl:2 \(ZeroDivisionError",
        "in_batches": "failed on the batch that starts with rows.jsonl:1",
        "huge": "returned a huge integer for rows.jsonl:1",
        "exiting": r"failed on rows.jsonl:1 \(SystemExit",
        "short": "returned 1 values for the 8 completions from rows.jsonl:1",
        "nothing": "returned None for the 8",
        "not_a_number": "returned nan for rows.jsonl:2",
        "text": "returned '1' for rows.jsonl:1",
    }
    trainer = job.trainer(f"method.rewards={tmp_path}/own.py:text")  # For its engine.
    for name, message in (faults | {"misspelt": "takes 'levle', which is no column"}).items():
        config = load_config(job.yaml, [f"method.rewards={tmp_path}/own.py:{name}"])
        with pytest.raises(UserError, match=f"method.rewards: .*own.py:{name} {message}"):
            sampling = Sampling(config, trainer.source, trainer.corpus, trainer.dtype)
            sampling.start(trainer.engine)
            sampling.rollouts(1, trainer.batches[1], {})
    for message in run_on_ranks(2, failure_of, job, f"method.rewards={tmp_path}/own.py:raising", timeout=60):
        assert re.search(faults["raising"], message)


def test_other_kinds_of_numbers_count_and_a_step_that_cannot_learn_warns(tmp_path, caplog):
    job = text_job(tmp_path, [{"prompt": "Hello", "level": 1}])
    (job.model / "generation_config.json").write_text("{}")
    keys = f"generation.max_new_tokens=1 method.mask_truncated_completions=true method.rewards={tmp_path}/own.py"
    trainer = job.trainer(f"{keys}:exact")
    line = trainer.sampling.rollouts(1, trainer.batches[1], {}).lines[0]
    assert (line["reward"], line["extra/level"]) == (0.25, 1)
    assert "1 values of 'short' for 4 completions" in caplog.text and "masks all its rollouts" in caplog.text
    job.trainer(f"{keys}:abstaining").samples(1)
    assert "None for every rollout" in caplog.text


def test_a_function_gets_every_column_whatever_its_batch_holds(tmp_path):
    job = text_job(tmp_path, [{"prompt": "Hello", "hint": 2}, {"prompt": "Hi"}])
    trainer = job.trainer(f"method.rewards={tmp_path}/own.py:hinted step_scheduler.global_batch_size=1")
    rewards = [trainer.sampling.rollouts(step, trainer.batches[step], {}).lines[0]["reward"] for step in (1, 2)]
    assert rewards == [2, None]


def failure_of(job, keys):
    with pytest.raises(UserError) as error:
        job.trace(keys)
    return str(error.value)


USER = {"role": "user", "content": "Hello world"}


@pytest.mark.parametrize(
    ("row", "keys", "chat", "reference"),
    [
        ({"prompt": "Hello world", "answer": 7}, [], [USER], "7"),
        ({"prompt": CHAT, "label": False}, [], CHAT, "false"),
        ({"messages": CHAT}, [], CHAT, None),
        ({"messages": [*CHAT, {"role": "assistant", "content": "one"}]}, [], CHAT, "one"),
        ({"instruction": "Hello world"}, ["dataset.system=Hi"], CHAT, None),
        ({"q": "world", "a": "one"}, ["dataset.prompt=Hello {q}", "dataset.completion={a}"], [USER], "one"),
        ({"q": "world", "solution": "two"}, ["dataset.prompt=Hello {q}"], [USER], "two"),
    ],
)
def test_a_prompt_is_what_the_chat_template_gives(shared_job, row, keys, chat, reference):
    write_rows(shared_job.folder / "rows.jsonl", [row])
    config = load_config(shared_job.yaml, keys)
    source = ModelSource.open(config.model)
    corpus = corpus_of(config, source)
    speech = Speech(source, corpus.stop_token_ids)
    question = speech.question(corpus.train[0].store[0])
    assert question.ids.tolist() == source.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert (question.reference, question.row.cells) == (reference, row)
    assert {source.tokenizer.convert_tokens_to_ids("<|im_end|>"), source.tokenizer.eos_token_id, 2, 19} < set(
        speech.stop_ids
    )


@pytest.fixture(scope="module")
def shared_job(tmp_path_factory):
    return text_job(tmp_path_factory.mktemp("prompts"), [{"prompt": "Hello"}])


def test_without_a_template_a_prompt_has_bos_and_no_eos_and_an_overlong_one_is_dropped(tmp_path, caplog):
    job = text_job(
        tmp_path, [{"prompt": "Hello world"}, {"prompt": "Hello " * 9}], lambda: plain_tokenizer(adds_bos=True)
    )
    config = load_config(job.yaml, ["dataset.max_length=8"])
    source = ModelSource.open(config.model)
    (sample,) = corpus_of(config, source).train[0].store
    assert sample.input_ids.tolist() == source.tokenizer("Hello world")["input_ids"]
    assert "1 of 2 rows are dropped" in caplog.text


def test_mistakes_are_refused_before_training(shared_job):
    job = shared_job
    write_rows(
        job.folder / "rows.jsonl",
        [{"prompt": "Hello", "answer": "1"}, {"prompt": "Hello", "answer": "one"}, {"prompt": "Hi"}],
    )
    cases = {
        "method.rewards=exact_match": "exact_match needs the right reply, which rows.jsonl:3 lacks",
        "method.rewards=final_number": "that of rows.jsonl:2 is 'one'",
        "method.rewards=exact": "Did you mean 'exact_match'",
        "method.rewards=macro_f1": "judges a whole dataset",
        "method.rewards=own.py": "Write own.py:name",
        "method.rewards=[]": "is empty",
        "method.reward_weights=[1,2]": "needs as many numbers",
        "method.reference=other": "does nothing while beta is 0",
        "method.num_generations=1": "method.num_generations",
        "packed_sequence.packed_sequence_size=64": "does not take prompts",
        "dataset.text={prompt}": "the method needs prompts",
        "evaluation.metrics=exact_match": "needs a validation_dataset",
    }
    for (keys, expected), message in zip(cases.items(), job.refusals(cases), strict=True):
        assert expected in message, keys
    (job.folder / "rows.jsonl").write_text(json.dumps({"question": "Hello world", "answer": "1"}))
    assert 'dataset.prompt: "{question}"' in job.refusals([""])[0]


def test_a_reward_model_without_a_template_does_not_read_the_models(tmp_path):
    job, judge = text_job(tmp_path, [{"prompt": "Hello"}]), tmp_path / "judge"
    stock = reference.load_classifier(save_tiny_model("llama", judge, vocab_size=382))
    stock.save_pretrained(judge)
    with pytest.raises(UserError, match="has no token 383"):
        job.trainer(f"method.rewards={judge}").samples(1)
    (tokenizer := plain_tokenizer()).save_pretrained(judge)
    trainer = job.trainer(f"method.rewards={judge}")
    for line in trainer.sampling.rollouts(1, trainer.batches[1], {}).lines:
        ids = [*tokenizer("Hello" + line["completion"])["input_ids"], tokenizer.eos_token_id]
        assert line["reward"] == pytest.approx(reference.reward_of(stock, ids).item(), abs=1e-5)


def test_the_advice_on_a_prompt_that_fills_the_positions_works(tmp_path):
    job = grpo_job(tmp_path, "gpt2", [{"input_ids": [25] * length, "bonus": 1} for length in (63, 64, 70)])
    assert "dataset.max_length=63 or less" in job.refusals([""])[0]
    assert [len(one) for one in job.trainer("dataset.max_length=63").samples(1)] == [64] * 4
