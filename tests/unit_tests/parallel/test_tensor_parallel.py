import json
import logging

import pytest
import torch

from meshtune.components.parallel import shards
from tests.harness import Job, held_share
from tests.ranks import run_on_ranks
from tests.sweeps import exhaustive
from tests.tiny_models import random_rows

TP = "distributed.tp_size=2 step_scheduler.local_batch_size=2"
SP = "distributed.sequence_parallel=true"
MEGATRON = "distributed.strategy=megatron_fsdp"


def plan(**styles):
    return f"{TP} distributed.tp_plan={json.dumps(styles, separators=(',', ':'))}"


def short_job(folder, model, **changes):
    return Job.create(folder, model, rows=random_rows(7), batch_size=6, **changes)


def sharded_share(traces, part):
    """1 if no element of those weights is on two ranks, and 0 if all are on both."""
    return 2 - sum(held_share(trace, part) for trace in traces)


@pytest.mark.parametrize(
    ("model", "blocks"),
    [
        *((name, "layers") for name in ("llama_biases", "llama_9_heads", "phi3", "gpt_neox")),
        *exhaustive(*((name, "layers") for name in ("mistral", "qwen2", "gemma2", "opt", "cohere"))),
        ("gpt2", ".h."),
    ],
)
def test_the_default_plan_shards_other_architectures_exactly(tmp_path, model, blocks):
    by_rank = short_job(tmp_path, model).check(2, [TP, f"{TP} {SP} {MEGATRON}"])
    for traces in zip(*by_rank, strict=True):
        assert sharded_share(traces, blocks) > 0.95


@pytest.mark.parametrize("model", ["gpt2", *exhaustive("phi3")])
def test_fused_projections_under_data_parallel_sharding(tmp_path, model):
    short_job(tmp_path, model).check(4, [TP, f"{TP} {MEGATRON}"])


@pytest.mark.parametrize(("model", "size"), [("llama_9_heads", 3), ("qwen3", 4)])
def test_other_sizes_also_above_the_number_of_key_heads(tmp_path, model, size):
    short_job(tmp_path, model).check(size, [f"distributed.tp_size={size} {SP}"])


def test_a_width_that_does_not_divide_stays_replicated(tmp_path):
    traces = [of_rank[0] for of_rank in short_job(tmp_path, "llama", intermediate_size=97).check(2, [TP])]
    assert (sharded_share(traces, "self_attn"), sharded_share(traces, "mlp")) == (1, 0)


def test_experts_too_narrow_for_the_grouped_kernel(tmp_path):
    short_job(tmp_path, "mixtral", intermediate_size=38).check(2, ["", TP])


def test_a_users_plan_is_followed_and_its_qk_norms_need_no_mention(tmp_path):
    styles = {"self_attn.[qkv]_proj": "colwise", "model.layers.*.self_attn.o_proj": "rowwise", "lm_head": "colwise"}
    traces = [of_rank[0] for of_rank in short_job(tmp_path, "qwen3").check(2, [plan(**styles)])]
    shares = [sharded_share(traces, part) for part in ("q_proj", "lm_head", "mlp", "embed_tokens")]
    assert shares == pytest.approx([1, 1, 0, 0])


def test_a_plan_that_cuts_a_tied_head_cuts_its_embedding(job):
    traces = [of_rank[0] for of_rank in job.check(2, [plan(lm_head="colwise_gather_output")])]
    assert sharded_share(traces, "embed_tokens") == pytest.approx(1)


def test_a_plan_that_cannot_work_is_refused_before_training(job):
    expected = {
        plan(q_prj="colwise"): "'q_prj' matches no module",
        plan(q_proj="colwize"): "Did you mean 'colwise'?",
        plan(input_layernorm="colwise"): "a LlamaRMSNorm, which cannot be cut",
        plan(q_proj="colwise"): "would not be exact",
    }
    for messages in run_on_ranks(2, job.refusals, expected):
        for message, wanted in zip(messages, expected.values(), strict=True):
            assert wanted in message


def test_a_plan_whose_shapes_fit_but_whose_numbers_do_not_is_refused(tmp_path):
    # Cut in one piece, the first rank would get all of the gate and the second all of the up projection.
    wrong = plan(gate_up_proj="colwise", down_proj="rowwise")
    assert "is off by" in run_on_ranks(2, Job.create(tmp_path, "phi3").refusals, [wrong])[0][0]


def test_a_size_that_divides_nothing_names_those_that_do(tmp_path):
    job = Job.create(tmp_path, intermediate_size=64)
    assert "Use one of: 1, 2, 4, 8, 16" in run_on_ranks(3, job.refusals, ["distributed.tp_size=3"])[0][0]


def test_the_hf_plan_of_a_model_without_one_is_refused(tmp_path):
    job = Job.create(tmp_path, "gpt2")
    assert "no plan of its own" in run_on_ranks(2, job.refusals, [f"{TP} distributed.use_hf_tp_plan=true"])[0][0]


def notes_of_setup(job, overrides):
    notes = []
    handler = logging.Handler()
    handler.emit = lambda record: notes.append(record.getMessage())
    logging.getLogger("meshtune").addHandler(handler)
    logging.getLogger("meshtune").setLevel(logging.INFO)
    job.trainer(overrides)
    return "\n".join(notes)


def test_the_run_says_which_plan_what_stayed_whole_and_what_odd_heads_cost(tmp_path):
    notes = run_on_ranks(2, notes_of_setup, Job.create(tmp_path, "llama_9_heads"), TP)[0]
    for part in ("meshtune's plan", "Replicated: model.layers.*.input_layernorm", "repeats the attention", "1, 3."):
        assert part in notes


def clip_and_step(job, overrides):
    trainer = job.trainer(overrides)
    sharder, norms = trainer.engine.sharder, []
    trainer.engine.optimizer.register_step_pre_hook(lambda *_: norms.append(sharder.gradient_norm().item()))
    for step in (1, 2, 3):
        trainer.apply_gradients(step, trainer.compute_gradients(step))
    model = sharder.model.model
    replicated = {name: shards.local(tensor) for name, tensor in sharder.tensors.items() if "norm" in name}
    return norms, replicated, model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("extra", ["optimizer.foreach=true", f"{SP} {MEGATRON}"])
def test_clipping_replicas_and_ties_hold_over_steps(tmp_path, extra):
    job = Job.create(tmp_path, "qwen3", tie_word_embeddings=True)
    limit = min(job.expected().norms) / 2
    first, second = run_on_ranks(2, clip_and_step, job, f"{TP} {extra} clip_grad_norm.max_norm={limit}")
    assert first[0] == pytest.approx([limit] * 3, rel=1e-5)
    torch.testing.assert_close(first[1], second[1], rtol=0, atol=0)
    assert first[2] and second[2]
