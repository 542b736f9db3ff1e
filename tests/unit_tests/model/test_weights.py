import pytest
import torch
from safetensors.torch import load_file, save_file

from meshtune import UserError
from meshtune.components.config.schema import ModelConfig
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
    sharder = job.trainer(overrides).sharder
    return {name: sharder.whole(name) for name in sharder.tensors}, dict(sharder.model.model.named_buffers())


def test_every_layout_starts_from_the_same_random_weights_and_right_buffers(tmp_path):
    job = Job.create(tmp_path, "mixtral")
    overrides = f"model.pretrained_model_name_or_path=null model.config={job.model}"
    alone, sharded = (run_on_ranks(size, state_after_setup, job, overrides) for size in (1, 2))
    torch.testing.assert_close(alone[0][0], sharded[0][0], rtol=0, atol=0)
    for _, buffers in (*alone, *sharded):
        torch.testing.assert_close(buffers, dict(reference.load(job.model).named_buffers()), rtol=0, atol=0)
