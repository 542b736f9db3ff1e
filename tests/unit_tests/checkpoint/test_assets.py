"""An export is the source, with new weights."""

import json
import os
import re
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from meshtune.cli import main
from meshtune.components.checkpoint.assets import Assets
from meshtune.components.checkpoint.manifest import Manifest, size_and_checksum
from meshtune.components.config.schema import ModelConfig
from meshtune.components.model.build import build_empty
from meshtune.components.model.source import ModelSource
from tests.tiny_models import save_tiny_model, tiny_config
from tests.tokenizers import CHAT_TEMPLATE, chat_tokenizer

TEMPLATES = {"default": CHAT_TEMPLATE, "tool_use": "tools: " + CHAT_TEMPLATE}
EXTRAS = ("preprocessor_config.json", "video_preprocessor_config.json", "tokenizer.model", "LICENSE")
SCALING = {"rope_type": "linear", "factor": 2.0}


def edit(path, *dropped, **changes):
    settings = {key: value for key, value in json.loads(path.read_text()).items() if key not in dropped}
    path.write_text(json.dumps(settings | changes))


def as_transformers_4_saves(folder):
    """Returns the files that an export has to keep."""
    tokenizer = chat_tokenizer()
    save_tiny_model("llama", folder, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").unlink()
    named = [{"name": name, "template": template} for name, template in TEMPLATES.items()]
    edit(folder / "tokenizer_config.json", "backend", tokenizer_class="PreTrainedTokenizerFast", chat_template=named)
    edit(folder / "config.json", "rope_parameters", "dtype", rope_theta=1e5, rope_scaling=None, torch_dtype="float32")
    for name in (*EXTRAS, "trainer_state.json", "notes.py"):
        (folder / name).write_text("{}")
    return {name: (folder / name).read_bytes() for name in (*EXTRAS, "tokenizer.json", "tokenizer_config.json")}


def settings(folder):
    return json.loads((folder / "config.json").read_text())


def saved_assets(folder, template=None, has_config=True, **keys):
    source = ModelSource.open(ModelConfig(config=str(folder), **keys))
    assets = Assets(source, build_empty(source), template)
    assets.save(folder / "out", assets.config if has_config else None)
    return folder / "out"


@pytest.fixture
def umask():
    earlier = os.umask(0o027)
    yield
    os.umask(earlier)


@pytest.mark.parametrize("overrides", ["", "peft.dim=2"])
def test_every_export_has_the_sources_files_as_they_are(job, umask, overrides):
    kept, expected = as_transformers_4_saves(job.model), settings(job.model)
    job.run(overrides)
    main(["export", str(job.output), "-o", str(job.folder / "out"), *["--merge"] * bool(overrides)])
    for folder in (job.output / "final", job.folder / "out"):
        assert {name: (folder / name).read_bytes() for name in kept} == kept
        assert not (folder / "trainer_state.json").exists() and not (folder / "notes.py").exists()
        assert AutoTokenizer.from_pretrained(folder).chat_template == TEMPLATES
        assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o640}
        assert (folder / "adapter_config.json").exists() or settings(folder) == expected


def test_the_weights_keep_the_keys_that_transformers_4_gave_them(job):
    text = {key: getattr(tiny_config("gemma2"), key) for key in ("vocab_size", "hidden_size", "num_hidden_layers")}
    vision = {"hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 16, "patch_size": 4}
    text |= {"intermediate_size": 32, "head_dim": 8}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    AutoModelForCausalLM.from_config(config).save_pretrained(job.model)
    tensors = load_file(job.model / "model.safetensors")
    old = {
        re.sub(r".*vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", k): v.clone()
        for k, v in tensors.items()
    }
    save_file(old, job.model / "model.safetensors")
    job.run("optimizer.lr=0 step_scheduler.max_steps=1")
    main(["export", str(job.output), "-o", str(job.folder / "out")])
    for folder in (job.output / "final", job.folder / "out"):
        torch.testing.assert_close(load_file(folder / "model.safetensors"), old, rtol=0, atol=0)


def test_a_checkpoint_of_the_first_release_gets_the_files_from_the_source(job, caplog):
    kept, expected = as_transformers_4_saves(job.model), settings(job.model)
    job.run("step_scheduler.max_steps=1")
    folder = job.output / "checkpoints/step_1"
    shutil.rmtree(folder / "model")
    source = job.trainer().source
    source.tokenizer.chat_template = CHAT_TEMPLATE
    for part in (source.config, source.tokenizer):
        part.save_pretrained(folder / "model")
    names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
    files = {name: size_and_checksum(folder / name) for name in names if name != "manifest.json"}
    replace(Manifest.read(folder), files=files, commits=None).write(folder)

    main(["export", str(folder), "-o", str(job.folder / "out"), "--dtype", "bfloat16"])
    assert {name: (job.folder / "out" / name).read_bytes() for name in kept} == kept
    assert settings(job.folder / "out") == expected | {"torch_dtype": "bfloat16"}
    assert "source is gone" not in caplog.text
    shutil.rmtree(job.model)
    main(["export", str(folder), "-o", str(job.folder / "later")])
    assert "source is gone" in caplog.text


@pytest.mark.parametrize(
    ("written", "overrides", "changes"),
    [
        ({"model_type": "llama", "rope_theta": 1e5}, {"rope_parameters": {"rope_theta": 7.0}}, {"rope_theta": 7.0}),
        ({"model_type": "qwen2", "rope_theta": 1e5}, {"rope_parameters": SCALING}, {"rope_scaling": SCALING}),
        (
            {"model_type": "gpt_neox", "rotary_emb_base": 500, "rotary_pct": 0.5},
            {"rope_parameters": {"rope_theta": 7.0}},
            {"rotary_emb_base": 7.0},
        ),
        (
            {"model_type": "gemma3_text", "rope_theta": 1e6, "rope_local_base_freq": 1e4},
            {"rope_parameters": {"full_attention": SCALING, "sliding_attention": {"rope_theta": 7.0}}},
            {"rope_scaling": SCALING, "rope_local_base_freq": 7.0},
        ),
        ({"model_type": "gpt2", "n_layer": 2}, {"num_hidden_layers": 1}, {"n_layer": 1}),
        ({"model_type": "mixtral", "output_router_logits": True}, {}, {"output_router_logits": False}),
    ],
)
def test_what_the_run_changed_is_written_in_the_sources_spelling(tmp_path, written, overrides, changes):
    (tmp_path / "config.json").write_text(json.dumps(written))
    assert settings(saved_assets(tmp_path, overrides=overrides)) == written | changes


@pytest.mark.parametrize(
    ("trained", "expected"),
    [
        ("{{ 1 }}", TEMPLATES | {"default": "{{ 1 }}", "source_default": CHAT_TEMPLATE}),
        (TEMPLATES["tool_use"], dict.fromkeys(TEMPLATES, TEMPLATES["tool_use"]) | {"source_default": CHAT_TEMPLATE}),
    ],
)
def test_the_trained_template_becomes_the_default_and_no_named_one_is_lost(tmp_path, trained, expected):
    kept = as_transformers_4_saves(tmp_path)
    out = saved_assets(tmp_path, trained)
    assert AutoTokenizer.from_pretrained(out).chat_template == expected
    assert (out / "tokenizer.json").read_bytes() == kept["tokenizer.json"]


def test_a_tokenizer_that_only_the_config_names_loads_beside_an_adapter(tmp_path, caplog):
    save_tiny_model("gpt2", tmp_path)
    chat_tokenizer().backend_tokenizer.model.save(str(tmp_path))  # vocab.json and merges.txt, as GPT-2 has them.
    found, expected = map(AutoTokenizer.from_pretrained, (saved_assets(tmp_path, has_config=False), tmp_path))
    assert found.encode("Hello world") == expected.encode("Hello world") != []
    assert not caplog.records


def test_another_models_tokenizer_replaces_the_sources_whole(tmp_path):
    as_transformers_4_saves(tmp_path)
    chat_tokenizer(adds_bos=True).save_pretrained(tmp_path / "other")
    out = saved_assets(tmp_path, tokenizer=str(tmp_path / "other"))
    assert (out / "tokenizer.json").read_bytes() == (tmp_path / "other/tokenizer.json").read_bytes()
    assert (out / "preprocessor_config.json").exists() and not (out / "tokenizer.model").exists()


def test_tokens_that_a_users_code_adds_are_kept(tmp_path):
    as_transformers_4_saves(tmp_path)
    source = ModelSource.open(ModelConfig(config=str(tmp_path)))
    source.tokenizer.add_tokens(["<new>"])
    Assets(source, build_empty(source)).save(tmp_path / "out", source.config)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").tokenize("<new>") == ["<new>"]
