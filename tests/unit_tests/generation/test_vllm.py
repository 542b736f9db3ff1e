"""The vLLM sampler against the stand-in server. Its replies are held to plain transformers with the run's weights."""

import threading
import zlib

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from meshtune import UserError
from meshtune.components.config.generation import GenerationConfig
from meshtune.components.config.vllm import VllmConfig
from meshtune.components.errors import RunError
from meshtune.components.generation.requests import Decoding, Request
from meshtune.recipes.vllm_sampler import vllm_sampler
from tests import reference
from tests.harness import Job
from tests.ranks import run_on_ranks
from tests.tiny_models import VOCAB_SIZE
from tests.unit_tests.generation.helpers import assert_replays, grpo_job
from tests.vllm_stand_in import StandIn

PROMPTS = [np.array([5, 9, 33, 71, 8]), np.array([5, 9, 100])]
REQUESTS = [Request(prompt, 4, (0, 1, row, index)) for row, prompt in enumerate(PROMPTS) for index in range(2)]
WARM = Decoding(stop_ids=(), temperature=0.6)
LORA = "peft.dim=4 peft.alpha=8"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job.create(tmp_path_factory.mktemp("job"), tie_word_embeddings=False)


@pytest.fixture(scope="module")
def trainer(job):
    """For tests that leave its weights alone."""
    return job.trainer()


@pytest.fixture(scope="module")
def lora_trainer(job):
    return job.trainer(LORA)


@pytest.fixture
def server(job):
    with StandIn(job.model) as server:
        yield server


def sampler_of(trainer, url, temperature=1, **settings):
    config = trainer.config.model_copy(update={"generation": GenerationConfig(temperature=temperature)})
    return vllm_sampler(config, VllmConfig(url=url, **settings), trainer.source, trainer.engine, 32)


def weights_of(trainer):
    sharder = trainer.engine.sharder
    return {name: sharder.whole(name) for name in sharder.everything}


def update_wildly(trainer):
    """Every trained weight moves by about 0.1, each element its own way."""
    for name, shard in trainer.engine.sharder.trainable.items():
        shard.grad = torch.randn(shard.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    trainer.engine.update(0.1, 1, seed=(0,))


def plain_model(job, weights, **lora):
    model = reference.load(job.model)
    if lora:
        model = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, **lora)).base_model.model
    assert not model.load_state_dict(weights, strict=False).unexpected_keys
    return model.eval()


@torch.no_grad()
def plain_log_probs(model, prompt, ids, temperature):
    logits = model(torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(ids)), ids]


def largest_gap(model, replies, temperature=0.6):
    return max(
        (plain_log_probs(model, request.prompt, reply.ids, temperature) - torch.tensor(reply.log_probs)).abs().max()
        for request, reply in zip(REQUESTS, replies, strict=True)
    )


def test_log_probs_are_the_trainers_at_the_temperature_whatever_the_server_prefers(job, trainer, server):
    """huggingface/trl#4159."""
    server.generation_config = {"temperature": 2, "top_p": 0.5, "top_k": 3, "min_p": 0.3}
    server.generation_config |= {"repetition_penalty": 2, "presence_penalty": 1}
    replies = sampler_of(trainer, f"{server.url}/v1/").replies(REQUESTS, WARM)
    model = reference.load(job.model)
    assert largest_gap(model, replies) < 1e-4 < 0.1 < largest_gap(model, replies, temperature=1)
    entropy = -plain_log_probs(model, PROMPTS[0], replies[0].ids, 0.6).sum().item()
    assert replies[0].entropy == pytest.approx(entropy, abs=1e-4)


def test_a_narrow_top_p_and_no_temperature_are_greedy(job, trainer, server):
    sampler, prompt = sampler_of(trainer, server.url), torch.tensor(PROMPTS[1])[None]
    stock = reference.load(job.model).generate(prompt, max_new_tokens=4, eos_token_id=None)[0, 3:].tolist()
    for decoding in Decoding(()), Decoding((), 1, top_p=1e-6):
        assert sampler.replies(REQUESTS[2:3], decoding)[0].ids == stock


def test_the_key_alone_decides_the_draws(trainer, server):
    sampler = sampler_of(trainer, server.url)
    requests = [Request(PROMPTS[0], 6, key) for key in [(1, 2), (2, 1), (1, 2, 0), (12,)]]
    replies = sampler.replies(requests, WARM)
    assert len({tuple(reply.ids) for reply in replies}) == 4
    assert sampler_of(trainer, server.url, concurrency=1).replies(requests[:0:-1], WARM) == replies[:0:-1]


def test_every_stop_id_stops_a_reply_and_no_other(trainer, server):
    """huggingface/trl#7039."""
    sampler, hot = sampler_of(trainer, server.url), Decoding((), temperature=2)
    free = [reply.ids for reply in sampler.replies(REQUESTS, hot)]
    stops = free[0][1], free[1][3]  # The second falls on the limit, and is no truncation.
    server.generation_config = {"eos_token_id": [free[2][0]]}
    replies = sampler.replies(REQUESTS[:3], hot._replace(stop_ids=stops))
    assert [(reply.ids, reply.is_truncated) for reply in replies] == [
        (free[0][:2], False),
        (free[1], False),
        (free[2], True),
    ]


@pytest.mark.parametrize("name", ["llama", "mixtral"])  # One has tied weights, and the other's are stored unfused.
def test_after_a_large_update_the_log_probs_still_agree(tmp_path, name):
    """huggingface/trl#5312. The prompts are the same both times, so their cached prefixes would be stale too."""
    job = Job.create(tmp_path, name)
    trainer = job.trainer()
    with StandIn(job.model) as server:
        sampler = sampler_of(trainer, server.url)
        sampler.replies(REQUESTS, WARM)
        sampler.replies(REQUESTS[:1], WARM)
        assert server.calls.count("/collective_rpc") == 1
        update_wildly(trainer)
        replies = sampler.replies(REQUESTS, WARM)
    assert largest_gap(plain_model(job, weights_of(trainer)), replies) < 1e-4
    assert largest_gap(reference.load(job.model), replies) > 1
    assert not list(job.output.iterdir())


@pytest.mark.parametrize(
    ("overrides", "lora", "merged_because"),
    [
        ("peft.use_rslora=true", {"use_rslora": True}, None),
        ("peft.use_dora=true", {"use_dora": True}, "DoRA"),
        ("peft.modules_to_save=[norm]", {}, "modules_to_save"),
        ("peft.target_modules=[up_proj,lm_head]", {"target_modules": ["up_proj", "lm_head"]}, "adapter on lm_head"),
    ],
)
def test_random_adapters_arrive_and_leave_the_training_weights_alone(
    job, server, tmp_path, caplog, overrides, lora, merged_because
):
    """unslothai/unsloth-zoo#941."""
    server.model.lm_head.weight.data.neg_()  # As an earlier run may have left it.
    trainer = job.trainer(f"{LORA} {overrides}")
    sampler = sampler_of(trainer, server.url, weights_dir=str(tmp_path))
    sampler.replies(REQUESTS, WARM)
    update_wildly(trainer)
    before = weights_of(trainer)
    replies = sampler.replies(REQUESTS, WARM)

    assert largest_gap(plain_model(job, before, **{"target_modules": "all-linear"} | lora), replies) < 1e-4
    assert largest_gap(reference.load(job.model), replies) > 0.1
    assert all(torch.equal(weight, before[name]) for name, weight in weights_of(trainer).items())
    sent = server.calls.count("/collective_rpc"), server.calls.count("/v1/load_lora_adapter")
    assert sent == ((2, 0) if merged_because else (1, 2))
    notes = [message for message in caplog.messages if "merged in" in message]
    assert [merged_because in note for note in notes] == ([True] if merged_because else [])
    assert len(list(tmp_path.glob("*/*"))) == (0 if merged_because else 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dev_mode": False}, "no endpoints"),
        ({"logprobs_mode": "raw_logprobs"}, "after the temperature"),
        ({"max_model_len": 31}, "holds 31 tokens"),
        ({"is_sleeping": True}, "asleep"),
        ({"load_format": "dummy"}, "--load-format dummy"),
        ({"enable_lora": False}, "merge_adapter=true"),
        ({"runtime_lora": False}, "merge_adapter=true"),
        ({"max_lora_rank": 1}, "up to rank 1, and peft.dim is 4"),
        ({"lora_target_modules": ["o_proj"]}, "--lora-target-modules"),
    ],
)
def test_an_unfit_server_is_refused_with_the_command_that_starts_a_fit_one(job, lora_trainer, settings, message):
    with StandIn(job.model, **settings) as server, pytest.raises(UserError, match=message) as error:
        sampler_of(lora_trainer, server.url)
    problem, command = str(error.value).splitlines()
    assert problem.startswith(f"generation.vllm.url: {server.url} ")
    assert command == (
        f"VLLM_SERVER_DEV_MODE=1 VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve {job.model} --host 127.0.0.1 "
        "--logprobs-mode processed_logprobs --max-model-len 32 --enable-lora --max-lora-rank 8"
    )


def test_merge_adapter_needs_no_lora_of_the_server(job, lora_trainer):
    with StandIn(job.model, enable_lora=False, runtime_lora=False) as server:
        replies = sampler_of(lora_trainer, server.url, merge_adapter=True).replies(REQUESTS, WARM)
    assert largest_gap(reference.load(job.model), replies) < 1e-4


def test_the_servers_key_comes_from_the_environment(trainer, server, monkeypatch):
    server.api_key = "sesame"
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    with pytest.raises(UserError, match="VLLM_API_KEY"):
        sampler_of(trainer, server.url)
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    assert sampler_of(trainer, server.url).replies(REQUESTS[:1], WARM)


def test_what_vllm_would_sample_wrongly_is_refused(tmp_path, trainer, server):
    with pytest.raises(UserError, match=r"generation\.temperature"):
        sampler_of(trainer, server.url, temperature=0.005)
    with pytest.raises(UserError, match="--max-model-len 65"):
        sampler_of(trainer, server.url).replies([Request(PROMPTS[0], 60)], WARM)
    with pytest.raises(UserError, match="keep them tied"):
        sampler_of(Job.create(tmp_path).trainer(f"{LORA} peft.modules_to_save=[lm_head]"), server.url)


@pytest.mark.parametrize(
    ("fault", "value", "message"),
    [
        ("holds_blocks", True, "did not clear its prefix cache"),
        ("sees_files", False, "did not load the weights: found no weights .* generation.vllm.weights_dir"),
        ("max_new_tokens", 3, "ended after 3 of 4 tokens"),
        ("logit_error", torch.nan, "not finite"),
    ],
)
def test_a_server_that_fails_ends_the_run(trainer, server, fault, value, message):
    sampler = sampler_of(trainer, server.url)
    setattr(server, fault, value)
    with pytest.raises(RunError, match=message):
        sampler.replies(REQUESTS, Decoding(()))


def test_a_server_that_is_taken_over_restarted_or_gone_is_noticed(job, trainer):
    with StandIn(job.model) as server:
        first, second = sampler_of(trainer, server.url), sampler_of(trainer, server.url)
        first.replies(REQUESTS[:1], WARM)
        second.replies(REQUESTS[:1], WARM)
        with pytest.raises(RunError, match="another run"):
            first.replies(REQUESTS[:1], WARM)
        server.restart()
        with pytest.raises(RunError, match="restarted"):
            second.replies(REQUESTS[:1], WARM)
        server.refuse_connections()
        with pytest.raises(RunError, match=r"did not sample: .*refused"):
            second.replies(REQUESTS, WARM)
        with pytest.raises(UserError, match=r"does not answer .*\n.*vllm serve"):
            sampler_of(trainer, server.url)


def test_a_server_that_hangs_times_out(trainer, server):
    sampler, released = sampler_of(trainer, server.url, timeout_seconds=0.3), threading.Event()
    server._set_version = lambda _: released.wait(10)
    with pytest.raises(RunError, match="timeout_seconds"):
        sampler.replies(REQUESTS, WARM)
    released.set()


def test_grpo_logs_the_gap_to_the_server_and_corrects_for_it(tmp_path):
    job = grpo_job(tmp_path)
    with StandIn(job.model, logit_error=torch.randn(VOCAB_SIZE, generator=torch.Generator().manual_seed(0))) as server:
        keys = f"generation.vllm.url={server.url} generation.vllm.importance_cap=1.5"
        found = job.trace(keys)
        job.run(keys)
    formula = reference.Grpo(importance_cap=1.5)
    assert_replays(found, reference.train(reference.load(job.model), found.rollouts, method=formula))
    assert formula.capped and all(line["sampling/sampling_logp_difference/mean"] > 0.3 for line in job.metrics())
    assert not list(job.output.glob(".vllm*/*"))


def sample_on_ranks(job, url, cases):
    found = []
    for case in cases:
        trainer = job.trainer(case)
        sampler = sampler_of(trainer, url)
        sampler.replies(REQUESTS, WARM)
        update_wildly(trainer)
        found.append((sampler.replies(REQUESTS, WARM), weights_of(trainer)))
    # Rank 0 fails before it has gathered anything, while the other rank is in the gathering.
    with pytest.raises(RunError, match=r"weights_dir: cannot write .* Not a directory"):
        sampler_of(trainer, url, weights_dir=str(job.yaml)).replies(REQUESTS, WARM)
    with pytest.raises(UserError, match="does not answer as vLLM"):
        sampler_of(trainer, f"{url}/elsewhere")
    return found


def test_sharded_weights_arrive_whole_and_rank_0s_failure_ends_all_ranks(job, server):
    everywhere = {"target_modules": "all-linear"}
    cases = {
        "": {},
        "distributed.strategy=megatron_fsdp": {},
        f"distributed.pp_size=2 {LORA}": everywhere,
        f"distributed.tp_size=2 {LORA} peft.modules_to_save=[norm]": everywhere,
    }
    first, second = run_on_ranks(2, sample_on_ranks, job, server.url, list(cases))
    for lora, (replies, weights), (others, _) in zip(cases.values(), first, second, strict=True):
        assert replies == others
        assert largest_gap(plain_model(job, weights, **lora), replies) < 1e-4
        assert largest_gap(reference.load(job.model), replies) > 0.1
    assert server.calls.count("/v1/completions") == len(cases) * 2 * len(REQUESTS)
