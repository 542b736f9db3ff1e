from dataclasses import replace

import numpy as np
import pytest
import torch

from meshtune.components.config.schema import ModelConfig
from meshtune.components.generation.draws import Draws
from meshtune.components.generation.requests import Decoding, Request
from meshtune.components.generation.sampler import LocalSampler
from meshtune.components.model.source import ModelSource
from meshtune.recipes.finished_run import frozen_on_one_device
from tests import reference
from tests.tiny_models import save_tiny_model
from tests.unit_tests.generation.helpers import STOPS, prompts, stock_greedy

PROMPTS = [np.array(row["input_ids"]) for row in prompts(6)]
# One is the start of another, and one comes twice.
PROMPTS += [PROMPTS[0][:-1], PROMPTS[1]]


def engine_of(folder):
    return frozen_on_one_device(ModelSource.open(ModelConfig(pretrained_model_name_or_path=str(folder))))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        folder = save_tiny_model("llama", tmp_path_factory.mktemp("llama"))
        return engine_of(folder).replica, reference.load(folder)


def rollouts(count=3):
    return [Request(ids, 9, (1, 2, row, index)) for row, ids in enumerate(PROMPTS) for index in range(count)]


@pytest.mark.parametrize(
    ("name", "changes"),
    [("gemma2", {}), ("gpt_oss", {"sliding_window": 4}), ("gpt2", {}), ("mixtral", {}), ("qwen3_next", {})],
)
def test_greedy_replies_are_those_of_stock_generate(tmp_path, caplog, name, changes):
    """With windows, caps, sinks, a table of positions, experts, and a state that is no cache of keys."""
    save_tiny_model(name, tmp_path, **changes)
    requests = [Request(ids, 1 + 5 * index % 11) for index, ids in enumerate(PROMPTS)]
    replies = LocalSampler(engine_of(tmp_path).replica).replies(requests, Decoding(tuple(STOPS[:6])))
    stock = reference.load(tmp_path)
    assert [reply.ids for reply in replies] == [stock_greedy(stock, *request[:2], STOPS[:6]) for request in requests]
    assert ("transformers' own generate" in caplog.text) == (name == "qwen3_next")


def test_log_probabilities_are_at_the_temperature_and_every_stop_token_stops(llama):
    """trl#4159 and trl#7039."""
    replica, stock = llama
    replies = LocalSampler(replica).replies(rollouts(), Decoding(tuple(STOPS), 0.6))
    for (prompt, limit, *_), reply in zip(rollouts(), replies, strict=True):
        logits = stock(torch.tensor([[*prompt, *reply.ids]])).logits[0, len(prompt) - 1 : -1] / 0.6
        expected = torch.distributions.Categorical(logits=logits)
        assert reply.log_probs == pytest.approx(expected.log_prob(torch.tensor(reply.ids)).tolist(), abs=1e-5)
        assert reply.entropy == pytest.approx(expected.entropy().sum().item(), rel=1e-5)
        assert not set(reply.ids[:-1]) & set(STOPS) and reply.is_truncated == (reply.ids[-1] not in STOPS)
        assert len(reply.ids) == limit or not reply.is_truncated
    assert len({reply.ids[-1] for reply in replies if not reply.is_truncated}) > 3
    assert len({len(reply.ids) for reply in replies}) > 3


def test_a_reply_depends_on_its_key_and_not_on_its_batch_or_its_path(llama):
    replica, decoding = llama[0], Decoding(tuple(STOPS), 1, top_p=0.9)
    together = [reply.ids for reply in LocalSampler(replica).replies(rollouts(), decoding)]
    assert len(set(map(tuple, together))) > 20
    for memory_gib in (1e-9, 1e-4):
        assert [one.ids for one in LocalSampler(replica, memory_gib).replies(rollouts()[::-1], decoding)] == together[
            ::-1
        ]
    plain = replace(replica, path=replace(replica.path, attention="eager", shortcuts=False))
    assert [reply.ids for reply in LocalSampler(plain).replies(rollouts(), decoding)] == together


def test_each_shared_token_is_computed_once_and_no_finished_reply_at_all(llama):
    replica, counts = llama[0], []
    with replica.filled() as model:
        embedding = model.model.get_input_embeddings()
    with embedding.register_forward_hook(lambda _, inputs, __: counts.append(inputs[0].numel())):
        replies = LocalSampler(replica).replies(rollouts(), Decoding(tuple(STOPS), 1))
    prefixes = {tuple(ids[: end + 1]) for ids in PROMPTS for end in range(len(ids))}
    assert counts[0] == len(prefixes) and sum(counts[1:]) == sum(len(reply.ids) - 1 for reply in replies)
    assert embedding.weight.is_meta


def chi_square_in_deviations(tokens, probabilities):
    """Tokens that are expected fewer than five times share one bin."""
    seen, expected = np.bincount(tokens, minlength=len(probabilities)), len(tokens) * probabilities
    assert not seen[expected == 0].any()
    seen, expected = (np.append(one[expected >= 5], one[expected < 5].sum()) for one in (seen, expected))
    bins = expected > 0
    return (((seen - expected)[bins] ** 2 / expected[bins]).sum() - bins.sum() + 1) / np.sqrt(2 * bins.sum() - 2)


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.5, 1), (1, 0.6)])
def test_frequencies_are_the_models_probabilities(llama, temperature, top_p):
    """Of the first token, and of the second after the commonest first one."""
    (replica, stock), prompt = llama, PROMPTS[0]

    def probabilities(ids, temperature):
        found = (stock(torch.tensor([ids])).logits[0, -1].double() / temperature).softmax(0).detach().numpy()
        found = found * np.array([found[found > one].sum() < top_p for one in found])
        return found / found.sum()

    requests = [Request(prompt, 2, (7, 1, 0, index)) for index in range(8000)]
    ids = np.array([reply.ids for reply in LocalSampler(replica).replies(requests, Decoding((), temperature, top_p))])
    assert abs(chi_square_in_deviations(ids[:, 0], probabilities([*prompt], temperature))) < 3.5
    first = np.bincount(ids[:, 0]).argmax()
    assert abs(chi_square_in_deviations(ids[ids[:, 0] == first, 1], probabilities([*prompt, first], temperature))) < 3.5
    if top_p == 1:
        assert chi_square_in_deviations(ids[:, 0], probabilities([*prompt], 1.25 * temperature)) > 5


def test_rounding_does_not_change_draws_from_a_large_vocabulary():
    logits = torch.randn(300, 50_000, generator=torch.Generator().manual_seed(0))
    requests, rows = [Request(PROMPTS[0], 1, (row,)) for row in range(300)], np.arange(300)
    rounded = logits * (1 + 1e-5 * torch.linspace(-1, 1, 50_000))
    first, second = (Draws(requests, Decoding((), 1)).extend(rows, one)[0] for one in (logits, rounded))
    assert first.tolist() == second.tolist() and len(set(first)) > 290
