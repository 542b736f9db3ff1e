"""The fast path is chosen by what a model does. The faults here are planted in Llama, whose name says nothing."""

import pytest
import torch
from transformers.models.llama import modeling_llama

from meshtune import UserError
from meshtune.components.engine.probe import Probe
from meshtune.components.model import attention
from meshtune.components.model.language_model import ForwardPath
from meshtune.components.model.source import ModelSource
from tests import reference
from tests.harness import Job
from tests.tiny_models import MODELS, tiny_config


def chosen(name, longest=30, **changes):
    return Probe(ModelSource(tiny_config(name, **changes), None, None), torch.device("cpu")).choose_path(longest)


@pytest.mark.parametrize("name", sorted(set(MODELS) - {"qwen3_next"}))
def test_attention_models_get_the_fast_path(name):
    assert chosen(name) == ForwardPath()


def test_a_recurrent_model_runs_one_sample_at_a_time_and_says_why(caplog):
    assert chosen("qwen3_next") == ForwardPath("sdpa", fused_head=True, shortcuts=False)
    (entry,) = caplog.records
    assert entry.levelname == "WARNING"
    assert "one at a time, because" in entry.message and "slower" in entry.message


def test_the_probe_is_small_for_a_large_model():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_hidden_layers": 80}
    assert chosen("llama", **sizes) == ForwardPath()


@pytest.mark.parametrize(
    ("name", "argument", "setting"),
    [("mistral", "sliding_window", {"sliding_window": 4096}), ("gemma2", "softcap", {"attn_logit_softcapping": 50.0})],
)
def test_a_window_or_cap_beyond_the_probes_reach_is_seen(monkeypatch, name, argument, setting):
    def forgetful(*arguments, **keywords):
        return attention.flat_attention(*arguments, **keywords | {argument: None})

    monkeypatch.setitem(attention.AttentionInterface._global_mapping, attention.FLAT_ATTENTION, forgetful)
    assert not chosen(name, **setting).flat


def wrap_forward(monkeypatch, module_class, change):
    forward = module_class.forward
    monkeypatch.setattr(module_class, "forward", lambda *args, **kwargs: change(forward(*args, **kwargs)))


def test_unknown_logit_logic_gets_the_models_own_head(monkeypatch, tmp_path, caplog):
    def bend(output):
        output.logits = torch.nn.functional.silu(output.logits)
        return output

    job = Job.create(tmp_path)
    wrap_forward(monkeypatch, modeling_llama.LlamaForCausalLM, bend)
    assert chosen("llama") == ForwardPath(fused_head=False, shortcuts=False)
    assert [entry.levelname for entry in caplog.records] == ["WARNING"] * 2
    assert "GiB for each 1,000 tokens" in caplog.messages[0] and "costs up to" in caplog.messages[1]
    reference.assert_same_training(job.trace(), job.expected())


def test_state_that_leaks_between_documents_gets_the_plain_path(monkeypatch, tmp_path):
    job = Job.create(tmp_path)
    wrap_forward(monkeypatch, modeling_llama.LlamaMLP, lambda output: output + 0.05 * output.cumsum(1))
    assert not chosen("llama").flat
    reference.assert_same_training(job.trace(), job.expected())


def test_longrope_runs_samples_alone_only_when_their_length_matters(tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 12}
    changes = {"rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0, **factors}}
    job = Job.create(tmp_path, max_position_embeddings=48, **changes)
    reference.assert_same_training(job.trace(), job.expected())
    factors["original_max_position_embeddings"] = 100
    assert chosen("llama", rope_parameters=changes["rope_parameters"] | factors, max_position_embeddings=400).flat


def test_dynamic_rope_is_refused_with_a_safe_length():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    with pytest.raises(UserError, match="max_length=20"):
        chosen("llama", rope_parameters=rope, max_position_embeddings=20)


def test_a_weight_that_the_small_copy_lacks_is_still_trained(tmp_path):
    """The copy is as wide as this model's embedding, so it needs no projection between the two."""
    job = Job.create(tmp_path, "opt", word_embed_proj_dim=32)
    reference.assert_same_training(job.trace(), job.expected())
