from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from meshtune import UserError
from meshtune.components.config.schema import ModelConfig
from meshtune.components.model.settings import with_depth
from meshtune.components.model.source import ModelSource
from meshtune.components.model.weights import initial_weights
from tests import reference
from tests.harness import Job
from tests.ranks import run_on_ranks
from tests.tiny_models import save_tiny_model, tiny_config


def loaded(folder, **keys):
    source = ModelSource.open(ModelConfig(pretrained_model_name_or_path=str(folder), **keys))
    return {name: tensor.float() for name, tensor in initial_weights(source, seed=0)}


@pytest.mark.parametrize("name", ["llama", "mixtral", "gpt2", "gpt_neox", "qwen3_next"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_streamed_weights_equal_from_pretraineds(tmp_path, name, dtype):
    save_tiny_model(name, tmp_path, dtype)
    torch.testing.assert_close(loaded(tmp_path), dict(reference.load(tmp_path).named_parameters()), rtol=0, atol=0)


def test_sharded_and_pickled_checkpoints_load(tmp_path):
    model = reference.load(save_tiny_model("mixtral", tmp_path / "whole"))
    model.save_pretrained(tmp_path / "sharded", max_shard_size="50KB")
    model.config.save_pretrained(tmp_path / "pickled")
    torch.save(model.state_dict(), tmp_path / "pickled" / "pytorch_model.bin")
    for folder in ("sharded", "pickled"):
        torch.testing.assert_close(loaded(tmp_path / folder), dict(model.named_parameters()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "lacks 1 of the model's weights, such as model.norm"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}), r"has shape \[3\]"),
        (lambda tensors: tensors.update({"lm_head.weight": torch.ones(127, 64)}), "tie_word_embeddings=false"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_refused(tmp_path, damage, message):
    file = save_tiny_model("llama", tmp_path) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    damage(tensors)
    save_file(tensors, file)
    with pytest.raises(UserError, match=message):
        loaded(tmp_path)


def test_a_truncated_file_a_missing_folder_and_a_misspelt_override_are_named(tmp_path):
    file = save_tiny_model("llama", tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"model\.safetensors is damaged"):
        loaded(tmp_path)
    with pytest.raises(UserError, match="no such folder"):
        loaded(tmp_path / "absent")
    with pytest.raises(UserError, match="Did you mean 'attention_dropout'"):
        loaded(tmp_path, overrides={"atention_dropout": 0.1})


def test_random_weights_follow_the_seed_and_the_models_own_initialisation():
    source = ModelSource(tiny_config("gpt2"), None, None)
    first, again, other = (dict(initial_weights(source, seed)) for seed in (1, 1, 2))
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    name = "transformer.h.0.mlp.c_fc.weight"
    assert not torch.equal(first[name], other[name])
    assert not torch.equal(first[name], first[name.replace("0", "1")])
    assert first[name].std() == pytest.approx(0.02, rel=0.05)
    assert first["transformer.h.0.mlp.c_proj.weight"].std() == pytest.approx(0.01, rel=0.05), "GPT-2 scales this one"


def state_after_setup(job, overrides):
    torch.use_deterministic_algorithms(True)  # This fills uninitialised memory with NaN.
    sharder = job.trainer(overrides).engine.sharder
    return {name: sharder.whole(name) for name in sharder.tensors}, dict(sharder.model.model.named_buffers())


def test_every_layout_starts_from_the_same_random_weights_and_right_buffers(tmp_path):
    job = Job.create(tmp_path, "mixtral")
    overrides = f"model.pretrained_model_name_or_path=null model.config={job.model}"
    alone, sharded = (run_on_ranks(size, state_after_setup, job, overrides) for size in (1, 2))
    torch.testing.assert_close(alone[0][0], sharded[0][0], rtol=0, atol=0)
    for _, buffers in (*alone, *sharded):
        torch.testing.assert_close(buffers, dict(reference.load(job.model).named_buffers()), rtol=0, atol=0)


Q = "model.layers.1.self_attn.q_proj"


def with_tensors(folder, changes):
    """`changes` maps a key to a dtype to store it in, or to None to leave it out. A new key gets ones."""
    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors |= {key: dtype and tensors.get(key, torch.ones(1)).to(dtype) for key, dtype in changes.items()}
    save_file({key: tensor for key, tensor in tensors.items() if tensor is not None}, file)
    return folder


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {f"{Q}.weight": torch.float8_e4m3fn, f"{Q}.weight_scale": torch.float32}),
        ("llama", {f"{Q}.weight": torch.float8_e5m2}),
        ("llama", {f"{Q}.weight": torch.int8}),
        ("llama", {f"{Q}.weight_scale_inv": torch.float32}),
        ("llama", {f"{Q}.weight": None, f"{Q}.qweight": torch.int32}),
        ("mixtral", {"model.layers.1.block_sparse_moe.experts.2.w3.weight": torch.uint8}),
        ("mixtral", {"model.layers.1.block_sparse_moe.experts.2.w3.weight_scale": torch.float32}),
    ],
)
def test_quantized_weights_are_refused_without_a_word_in_the_config(tmp_path, name, changes):
    source = ModelSource.open(ModelConfig(pretrained_model_name_or_path=str(save_tiny_model(name, tmp_path))))
    with_tensors(tmp_path, changes)
    with pytest.raises(UserError, match=r"is quantized \(.*layers\.1"):
        next(initial_weights(source, 0, skipped=["model.layers.1"]))  # As the pipeline rank that lacks the layer.


def test_a_pickled_or_nested_quantized_model_is_refused(tmp_path):
    model = reference.load(save_tiny_model("llama", tmp_path / "whole"))
    model.config.save_pretrained(tmp_path / "pickled")
    tensors = model.state_dict() | {f"{Q}.weight": torch.ones(64, 64, dtype=torch.int8)}
    torch.save(tensors, tmp_path / "pickled/pytorch_model.bin")
    text_config = {"quantization_config": {"quant_method": "gptq"}}
    AutoConfig.for_model("gemma3", text_config=text_config).save_pretrained(tmp_path / "nested")
    for folder in ("pickled", "nested"):
        with pytest.raises(UserError, match="is quantized"):
            loaded(tmp_path / folder)


@pytest.mark.parametrize(
    ("name", "key", "level"),
    [
        ("llama", "v_head.summary.weight", "WARNING"),
        ("llama", f"{Q}.bias", "WARNING"),
        ("llama", "model.layers.2.mlp.up_proj.weight", "WARNING"),
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq", "INFO"),
        ("gpt2", "transformer.h.0.attn.bias", "INFO"),
        ("qwen3_next", "mtp.fc.weight", "INFO"),
    ],
)
def test_an_unused_tensor_is_named(tmp_path, caplog, name, key, level):
    expected = loaded(save_tiny_model(name, tmp_path))
    assert not caplog.records
    torch.testing.assert_close(loaded(with_tensors(tmp_path, {key: torch.float32})), expected, rtol=0, atol=0)
    assert [(record.levelname, key in record.getMessage()) for record in caplog.records] == [(level, True)]


def test_layers_that_a_caller_leaves_out_are_not_called_unused(tmp_path, caplog):
    source = ModelSource.open(ModelConfig(pretrained_model_name_or_path=str(save_tiny_model("mixtral", tmp_path))))
    cut = dict(initial_weights(replace(source, config=with_depth(source.config, 1)), 0))
    assert cut.keys() == dict(initial_weights(source, 0, skipped=["model.layers.1"])).keys()
    assert not caplog.records
    loaded(tmp_path, overrides={"num_hidden_layers": 1})
    assert "model.layers.1." in caplog.text
