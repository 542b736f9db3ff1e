import json
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file

from meshtune import UserError, load_config
from meshtune.cli import main
from meshtune.components.config.schema import ModelConfig
from meshtune.components.model.source import ModelSource
from meshtune.components.model.weights import fingerprint, initial_weights
from meshtune.recipes import trainer
from meshtune.recipes.verify import verify
from tests import reference
from tests.ranks import run_on_ranks
from tests.tiny_models import save_tiny_model
from tests.tokenizers import chat_tokenizer
from tests.unit_tests.model.fake_hub import NAME, FakeHub
from tests.unit_tests.model.test_source import OWN_CODE

FROM_HUB = f"model.pretrained_model_name_or_path={NAME}"


@pytest.fixture
def hub(tmp_path):
    with FakeHub().serving(tmp_path / "cache") as hub:
        yield hub


def opened(**keys):
    return ModelSource.open(ModelConfig(pretrained_model_name_or_path=NAME, **keys))


def save_in_shards(job):
    model = reference.load(job.model)
    shutil.rmtree(job.model)
    model.save_pretrained(job.model, max_shard_size="60KB")
    return sorted(path.name for path in job.model.glob("*.safetensors"))


def test_every_file_is_from_one_commit_though_the_branch_moves(job, hub):
    save_in_shards(job)
    first = hub.push(job.model)
    hub.refs["v1"] = first
    source = opened()
    hub.push(save_tiny_model("qwen2", job.folder / "other"))
    expected = dict(reference.load(job.model).named_parameters())
    torch.testing.assert_close(dict(initial_weights(source, 0)), expected, rtol=0, atol=0)
    assert source.commits == {NAME: first}
    assert fingerprint(source) == fingerprint(job.trainer().source), "as for the same files in a folder"
    assert [opened(revision=revision).config.model_type for revision in ("v1", first, None)] == [
        *("llama", "llama", "qwen2")
    ]
    with pytest.raises(UserError, match="v2 is not a valid git identifier"):
        opened(revision="v2")


def test_a_subfolder_brings_its_own_files_and_no_others(job, hub):
    inner = save_tiny_model("qwen2", job.model / "chat")
    tokenizer = chat_tokenizer()
    tokenizer.chat_template = {"default": "{{ 1 }}", "tool_use": "{{ 2 }}"}
    tokenizer.save_pretrained(inner)
    save_tiny_model("gpt2", inner / "onnx")
    (inner / "pytorch_model.bin").write_text("the same weights again")
    hub.push(job.model)
    source = opened(subfolder="chat")
    assert (source.config.model_type, source.tokenizer.chat_template) == ("qwen2", tokenizer.chat_template)
    assert not any("safetensors" in name for name in hub.downloaded())
    local = ModelSource.open(ModelConfig(pretrained_model_name_or_path=str(job.model), subfolder="chat"))
    assert fingerprint(source) == fingerprint(local)
    assert all(name.startswith("chat/") and "onnx" not in name and ".bin" not in name for name in hub.downloaded())


def test_a_cached_model_opens_offline(job, hub, monkeypatch):
    save_in_shards(job)
    hub.push(job.model)
    expected = fingerprint(opened())
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hub.commits.clear()
    assert fingerprint(opened()) == expected


def test_a_run_and_all_that_is_made_of_it_keep_the_first_commit(job, hub, capsys):
    tokenizer = chat_tokenizer()
    save_tiny_model("llama", job.model, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(job.model)
    commit, lora = hub.push(job.model), "peft.dim=2"
    job.run(f"{lora} output_dir={job.folder}/unbroken")
    job.run(f"{lora} {FROM_HUB} step_scheduler.max_steps=1")
    hub.push(save_tiny_model("qwen2", job.folder / "other"))
    hub.refs["v2"] = hub.refs["main"]
    shutil.rmtree(job.folder / "cache")

    with pytest.raises(UserError, match=r"model\.revision was None and is now 'v2'"):
        job.run(f"{lora} {FROM_HUB} model.revision=v2")
    job.run(f"{lora} {FROM_HUB}")
    job.run(f"{lora} {FROM_HUB} checkpoint.restore_from={job.output}/checkpoints/step_1 output_dir={job.folder}/branch")
    for output in (job.output, job.folder / "branch"):
        torch.testing.assert_close(job.final_weights(output), job.final_weights(job.folder / "unbroken"))
    adapter = json.loads((job.output / "final/adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == (NAME, commit)
    assert f"revision: {commit}" in (job.output / "final/README.md").read_text()

    merged, answers = [], []
    for run in (job.output, job.folder / "unbroken"):
        main(["export", str(run), "--merge", "-o", str(run / "merged")])
        merged.append(load_file(run / "merged/model.safetensors"))
        shutil.rmtree(run / "checkpoints")
        main(["generate", str(run), "--prompt", "Hello", "--max-new-tokens", "4"])
        answers.append(capsys.readouterr().out)
    torch.testing.assert_close(*merged)
    assert answers[0] == answers[1]
    assert verify(load_config(job.yaml, [FROM_HUB, f"model.revision={commit}"]), steps=1)


def start_on_a_rank(job, hub):
    build_mesh, before_the_group = trainer.build_mesh, []

    def noting(*arguments):
        before_the_group.extend(hub.requests)
        return build_mesh(*arguments)

    trainer.build_mesh = noting
    with hub.serving(job.folder / "cache"):
        job.run(f"{FROM_HUB} model.trust_remote_code=true step_scheduler.max_steps=1")
    assert hub.requests == before_the_group
    return hub


def test_a_node_downloads_each_file_once_in_parallel_before_the_process_group(job):
    shards, hub = save_in_shards(job), FakeHub()
    (job.model / "modeling_own.py").write_text(OWN_CODE)
    config = json.loads((job.model / "config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": "modeling_own.OwnModel"}
    (job.model / "config.json").write_text(json.dumps(config))
    hub.push(job.model)
    hub.download_seconds = 0.1
    by_rank = run_on_ranks(3, start_on_a_rank, job, hub, timeout=120)
    downloaded = sorted(name for seen in by_rank for name in seen.downloaded())
    assert downloaded == sorted(path.name for path in job.model.iterdir())
    assert len(shards) > 3 and max(len(seen.downloading_threads) for seen in by_rank) > 1
    # Two for each file, a few for the list of files and for those that are absent, and two for each rank's commit.
    assert sum(len(seen.requests) for seen in by_rank) <= 2 * len(downloaded) + 4 + 2 * 3
    assert json.loads((job.output / "final/config.json").read_text())["architectures"] == ["OwnModel"]
