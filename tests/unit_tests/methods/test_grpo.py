import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from meshtune import load_config
from meshtune.cli import main
from meshtune.components.parallel.step import Step
from meshtune.recipes.verify import verify
from tests import reference
from tests.harness import results
from tests.ranks import run_on_ranks
from tests.tiny_models import save_tiny_model
from tests.tokenizers import plain_tokenizer
from tests.unit_tests.generation.helpers import (
    NEW_TOKENS,
    assert_replays,
    grpo_job,
    prompts,
    stored_rollouts,
    with_stops,
)
from tests.unit_tests.methods.helpers import (
    AC,
    CP,
    LORA,
    MEGATRON,
    PP,
    SP,
    TP,
    distill_formula,
    distill_job,
    overrides,
    trl_arguments,
)

SIZES = ("step_scheduler.local_batch_size=1", "step_scheduler.token_budget=20")
_CLIPPED = {"num_iterations": 2, "epsilon": 0.01, "epsilon_high": 0.02}
_EVERYTHING = {"beta": 0.3, "loss": "grpo", "mask_truncated_completions": True, **_CLIPPED}
_GSPO = {"importance_sampling_level": "sequence", "loss": "grpo", "baseline": "leave_one_out", **_CLIPPED}


def replayed(job, rollouts, settings, temperature=1, model=None):
    formula = reference.Grpo(reference.load(job.model), temperature, NEW_TOKENS, **settings)
    expected = reference.train(model or reference.load(job.model), rollouts, method=formula)
    assert bool(formula.clipped) == ("epsilon" in settings)
    return expected


def tokens_of(trace):
    return [[line["input_ids"] for line in lines] for lines in trace.rollouts]


def traces(cases):
    return [job.trace(keys) for job, keys in cases]


def test_rollouts_and_gradients_are_the_same_on_every_layout(tmp_path):
    """At any micro-batch size, as they were not in trl#6024. On-policy distillation shares the launch."""
    job, student = grpo_job(tmp_path / "grpo"), with_stops(distill_job(tmp_path / "distill"))
    (student.folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in prompts(11)))
    on_policy = f"method.on_policy=true method.divergence=reverse_kl generation.max_new_tokens={NEW_TOKENS}"
    kinds = [(job, ""), (job, f"{overrides(_EVERYTHING)} generation.temperature=0.7"), (student, on_policy)]
    alone = traces(kinds)
    expected = [
        replayed(job, alone[0].rollouts, {}),
        replayed(job, alone[1].rollouts, _EVERYTHING, 0.7),
        reference.train(
            reference.load(student.model), alone[2].rollouts, method=distill_formula(student, divergence="reverse_kl")
        ),
    ]
    cases = [
        (kind, f"{layout} {SIZES[(index + kind) % 2]}")
        for index, layout in enumerate(["", MEGATRON, TP, CP, PP])
        for kind in range(3)
    ]
    found = run_on_ranks(2, traces, [(kinds[kind][0], f"{kinds[kind][1]} {keys}") for kind, keys in cases])[0]
    cases.append((1, f"{TP} {SP} {AC} {PP}"))
    found += run_on_ranks(4, traces, [(job, f"{kinds[1][1]} {cases[-1][1]}")])[0]
    for (kind, keys), trace in zip([(0, ""), (1, ""), (2, ""), *cases], alone + found, strict=True):
        assert tokens_of(trace) == tokens_of(alone[kind]), (kind, keys)
        assert_replays(trace, expected[kind], (kind, keys))
    assert len({len(ids) for ids in tokens_of(alone[0])[0][:4]}) > 1


@pytest.mark.parametrize(
    "settings", [{"loss": "dr_grpo", "scale_rewards": "none"}, {"scale_rewards": "batch", **_GSPO}]
)
def test_the_variants_at_two_micro_batch_sizes(tmp_path, settings):
    """Dr. GRPO's gradient grew with the micro-batch in verl#3741."""
    job = grpo_job(tmp_path, "gemma2")
    found = job.traces(
        [f"{overrides(settings)} step_scheduler.local_batch_size={size} generation.temperature=2" for size in (1, 8)]
    )
    expected = replayed(job, found[0].rollouts, settings, 2)
    for trace in found:
        assert_replays(trace, expected)


@pytest.mark.parametrize("settings", [{}, {**_EVERYTHING, "importance_sampling_level": "sequence"}])
def test_trl_agrees_on_the_same_rollouts(tmp_path, settings):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    job, tokenizer = grpo_job(tmp_path, rows=prompts(6), vocab_size=384), plain_tokenizer()
    tokenizer.save_pretrained(with_stops(job, [*range(2, 60), tokenizer.eos_token_id]).model)
    job.run(f"{overrides(settings)} optimizer.weight_decay=0 generation.temperature=0.8")
    repeats = settings.get("num_iterations", 1)
    remaining, given = iter(stored_rollouts(job)[::repeats]), []

    def replay(_prompts, _trainer):
        given[:] = next(remaining)
        starts = [line["labels"].count(-100) for line in given]
        return {
            "prompt_ids": [line["input_ids"][:start] for line, start in zip(given, starts, strict=True)],
            "completion_ids": [line["labels"][start:] for line, start in zip(given, starts, strict=True)],
            "logprobs": None,
        }

    theirs = {{"loss": "loss_type"}.get(key, key): value for key, value in settings.items()}
    theirs |= trl_arguments(job) | {
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 3,
        "num_train_epochs": 1,
    }
    theirs.pop("train_sampling_strategy")
    trainer = GRPOTrainer(
        str(job.model),
        lambda **_: [line["reward"] for line in given],
        GRPOConfig(
            num_generations=4, temperature=0.8, max_completion_length=NEW_TOKENS, use_bias_correction_kl=False, **theirs
        ),
        Dataset.from_list([{"prompt": "Hello"}] * 6),
        rollout_func=replay,
    )
    trainer.train()
    logged = [line for line in trainer.state.log_history if "loss" in line]
    for found, expected in zip(job.metrics(), logged, strict=True):
        of_rollouts = ("reward", "reward_std", "frac_reward_zero_std", "completions/clipped_ratio")
        for name in ("loss", "grad_norm", *of_rollouts * ("reward" in expected)):  # TRL logs those once.
            assert found[name] == pytest.approx(expected[name], rel=1e-5, abs=1e-6), name
    both = [reference.Trace(initial=load_file(job.model / "model.safetensors")) for _ in range(2)]
    both[0].final, both[1].final = job.final_weights(), dict(trainer.model.named_parameters())
    assert reference.update_error(*both) <= reference.UPDATE_TOLERANCE


def test_groups_with_no_signal_cost_no_pass_and_still_get_the_optimizers_step(tmp_path, monkeypatch):
    rows = [row | {"bonus": 1 if index == 0 else None} for index, row in enumerate(prompts(6))]
    job, passes, forward_backward = grpo_job(tmp_path, rows=rows), [], Step.forward_backward
    monkeypatch.setattr(
        Step, "forward_backward", lambda step, own, *rest: passes.append(own) or forward_backward(step, own, *rest)
    )
    found = job.trace()
    ((micro_batch,),) = passes
    assert len(micro_batch) <= len(rows[0]["input_ids"]) + 4 * (NEW_TOKENS - 1)
    expected = replayed(job, found.rollouts, {})
    assert found.norms == pytest.approx(expected.norms, rel=1e-5) and found.norms[1] == 0
    assert reference.update_error(found, expected) <= reference.UPDATE_TOLERANCE


def test_a_run_that_is_killed_between_two_updates_of_one_rollout_resumes_to_the_same_bits(tmp_path, capsys):
    job = grpo_job(tmp_path)
    keys = f"{overrides(_EVERYTHING)} {LORA} step_scheduler.ckpt_every_steps=1 checkpoint.keep_last=null"
    job.run(keys)
    whole, rollouts = results(job), stored_rollouts(job)
    assert [len(lines) for lines in rollouts] == [12, 12, 8, 8] and rollouts[0] == rollouts[1]
    assert [line["group"] for line in rollouts[2]] == [0] * 4 + [1] * 4
    assert [line["advantage"] for line in rollouts[0]] == pytest.approx(reference.grpo_advantages(rollouts[0]))
    for folder in ("final", "checkpoints/step_2", "checkpoints/step_3", "checkpoints/step_4"):
        shutil.rmtree(job.output / folder)
    (job.output / "rollouts/step_9.jsonl").write_text("{")
    job.run(keys)
    assert (results(job), stored_rollouts(job)) == (whole, rollouts)

    page = (job.output / "report.html").read_text()
    assert all(
        f"<h2>{title}" in page
        for title in ("Reward", "Reply length", "Entropy", "KL", "Rollouts at step 1", "Rollouts at step 4")
    )
    assert main(["plan", "--config", str(job.yaml), *keys.split(), "--world-size=2"]) == 0
    assert main(["data", "--config", str(job.yaml)]) == 0
    shown = capsys.readouterr().out
    assert all(words in shown for words in ("\nsampling ", "Frozen models", "3 prompts per step"))


def test_verify_passes_and_sees_stale_weights_in_the_sampler(tmp_path, monkeypatch, capsys):
    job = grpo_job(tmp_path)
    config = load_config(
        job.yaml, f"{overrides(_EVERYTHING)} {LORA} generation.temperature=0.7 optimizer.lr=0.01".split()
    )
    assert verify(config)
    first = {}
    monkeypatch.setattr(
        "meshtune.components.parallel.sharder.Sharder.everywhere",
        lambda sharder, name, _: first.setdefault(name, sharder.everything[name].detach().clone()),
    )
    assert not verify(config) and "the sampler's log-probabilities." in capsys.readouterr().out


def test_a_reward_model_and_weights(tmp_path):
    job = grpo_job(tmp_path)
    judge = reference.load_classifier(save_tiny_model("qwen2", tmp_path / "judge"))
    judge.save_pretrained(tmp_path / "judge")
    names = f"[{tmp_path}/judge,{tmp_path}/rewards.py:constant]"
    trainer = job.trainer(f"method.rewards={names} method.reward_weights=[2,-1]")
    trainer.samples(1)
    with torch.no_grad():
        expected = [2 * reference.reward_of(judge, line["input_ids"]).item() - 0.1 for line in trainer.rollouts.lines]
    assert [line["reward"] for line in trainer.rollouts.lines] == pytest.approx(expected, abs=1e-5)
    assert "gives no single score" in job.refusals([f"method.rewards={job.model}"])[0]
