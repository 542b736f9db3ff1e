import json

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from meshtune import UserError
from meshtune.cli import main
from meshtune.components.config.schema import ModelConfig
from meshtune.components.model.source import ModelSource
from tests.ranks import run_on_ranks
from tests.tiny_models import tiny_config

OWN_CODE = """
from transformers import LlamaForCausalLM


class OwnModel(LlamaForCausalLM):
    pass
"""


def overridden(folder, **overrides):
    return ModelSource.open(ModelConfig(config=str(folder), overrides=overrides)).config


@pytest.mark.parametrize(
    "written", [{"rope_theta": 5e5}, {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}]
)
def test_a_rope_override_keeps_the_rest_in_either_spelling_of_the_file(tmp_path, written):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **written}))
    scaled = overridden(tmp_path, rope_parameters={"rope_type": "linear", "factor": 2.0})
    assert scaled.rope_parameters == {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5}
    assert overridden(tmp_path, rope_parameters={"rope_theta": 7.0}).rope_parameters["rope_theta"] == 7
    with pytest.raises(UserError, match=r"Use model\.overrides\.rope_parameters\.rope_theta"):
        overridden(tmp_path, rope_theta=7.0)


def test_an_override_inside_a_nested_config_changes_only_that(tmp_path):
    AutoConfig.for_model("gemma3", text_config={"hidden_size": 64}).save_pretrained(tmp_path)
    text_config = overridden(tmp_path, text_config={"attention_dropout": 0.5}).text_config
    assert (text_config.hidden_size, text_config.attention_dropout) == (64, 0.5)
    with pytest.raises(UserError, match="Did you mean 'attention_dropout'"):
        overridden(tmp_path, text_config={"atention_dropout": 0.5})


def test_derived_settings_follow_an_override(tmp_path):
    tiny_config("gpt2").save_pretrained(tmp_path)
    assert overridden(tmp_path, num_hidden_layers=5).n_layer == 5


def test_a_models_own_code_runs_only_when_trusted_and_travels_with_it(job):
    (job.model / "modeling_own.py").write_text(OWN_CODE)
    config = json.loads((job.model / "config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": "modeling_own.OwnModel"}
    (job.model / "config.json").write_text(json.dumps(config))
    assert type(job.trainer().engine.sharder.model.model).__name__ == "LlamaForCausalLM"
    run_on_ranks(1, train_and_export_own_code, job)


def train_and_export_own_code(job):
    job.run("model.trust_remote_code=true")
    main(["export", str(job.output), "-o", str(job.folder / "out"), "--trust-remote-code"])
    for folder in (job.output / "final", job.folder / "out"):
        assert type(AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)).__name__ == "OwnModel"
