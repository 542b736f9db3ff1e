import json
import math
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import meshtune
from meshtune import UserError, load_config
from meshtune.cli import main
from meshtune.components.config.schema import ModelConfig
from meshtune.components.model.build import allocate, build_empty
from meshtune.components.model.source import ModelSource
from meshtune.components.model.weights import fingerprint, initial_weights
from meshtune.recipes.verify import verify
from tests import reference
from tests.harness import Job, results
from tests.ranks import run_on_ranks
from tests.tiny_models import random_pairs, random_rows, save_tiny_model
from tests.tokenizers import chat_tokenizer
from tests.unit_tests.model.fake_hub import NAME, FakeHub

TOKENS = torch.arange(3, 19)[None]
MODEL = "model.pretrained_model_name_or_path"
PATTERNS = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 3}}
TIED_PAIR = {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


def save_adapter(base, folder, **settings):
    """By stock peft, with every trained weight moved from where it starts."""
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(reference.load(base), config)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn(weight.shape)
    model.save_pretrained(folder)
    return folder


def stock(base, adapter, **options):
    return peft.PeftModel.from_pretrained(reference.load(base), adapter, **options)


def opened(name, **keys):
    return ModelSource.open(ModelConfig(pretrained_model_name_or_path=str(name), **keys))


def assert_is_stock_peft(source, base, adapter):
    model, weights = build_empty(source), dict(initial_weights(source, seed=0))
    allocate(model, torch.device("cpu"))
    assert weights.keys() == dict(model.named_parameters()).keys()
    model.load_state_dict(weights, strict=False)
    expected = stock(base, adapter)(TOKENS).logits
    torch.testing.assert_close(model.eval()(TOKENS).logits, expected, rtol=0, atol=1e-5)
    assert (expected - reference.load(base)(TOKENS).logits).abs().max() > 1e-2


def edit(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def adapter_job(folder, model="llama", rows=None, **settings):
    """Two steps. The overrides name the adapter as the model."""
    job = Job.create(folder, model, rows or random_rows(7), batch_size=4)
    adapter = save_adapter(job.model, folder / "adapter", **settings)
    return job, adapter, f"{MODEL}={adapter}"


def stock_training(job, adapter, **options):
    trace = reference.train(stock(job.model, adapter, is_trainable=True).get_base_model(), job.batches, **options)
    for tensors in (trace.initial, trace.final, *trace.gradients):
        for name in list(tensors):
            tensors[name.replace(".modules_to_save.default", "")] = tensors.pop(name)
    return trace


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("llama", {"use_rslora": True, **PATTERNS}),
        ("llama", {"target_modules": ["q_proj"], "layers_to_transform": [1], "modules_to_save": ["norm", "lm_head"]}),
        ("llama", {"exclude_modules": ".*mlp.*", "modules_to_save": ["embed_tokens"]}),
        ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", TIED_PAIR),
        ("gemma2", {"use_dora": True, **TIED_PAIR}),
        ("llama_biases", {"bias": "all"}),
        ("gpt2", {"use_dora": True}),
        ("mixtral", {}),
    ],
)
def test_the_merged_weights_give_stock_pefts_forward(tmp_path, model, settings):
    base = save_tiny_model(model, tmp_path / "base")
    adapter = save_adapter(base, tmp_path / "adapter", **settings)
    assert_is_stock_peft(opened(adapter), base, adapter)


def test_it_trains_on_as_in_stock_peft_on_any_layout(tmp_path):
    job, adapter, start = adapter_job(tmp_path, modules_to_save=["lm_head"], **PATTERNS)
    cases = [f"{start} peft=lora distributed.{axis}_size=2" for axis in ("tp", "pp")]
    expected = stock_training(job, adapter)
    for case, found in zip(cases, run_on_ranks(2, job.traces, cases)[0], strict=True):
        reference.assert_same_training(found, expected, case)


def test_dpo_starts_at_ln_2_and_a_named_reference_is_merged(tmp_path):
    job, adapter, start = adapter_job(tmp_path, rows=random_pairs(7), use_dora=True)
    frozen = stock(job.model, adapter)
    expected = stock_training(job, adapter, method=lambda model, pairs: reference.dpo_loss(model, pairs, frozen))
    found = job.trace(f"{start} peft=lora method=dpo")
    assert found.losses[0] == pytest.approx(math.log(2), abs=1e-6)
    reference.assert_same_training(found, expected)
    found = job.trace(f"method=dpo method.reference={adapter}")
    reference.assert_same_training(found, job.expected(method=lambda m, pairs: reference.dpo_loss(m, pairs, frozen)))


@pytest.mark.parametrize("overrides", ["", "peft=lora", "peft=lora method=reward"])
def test_verify_has_stock_peft_on_its_plain_side(tmp_path, overrides):
    rows = random_pairs(7) if "reward" in overrides else None
    job, _, start = adapter_job(tmp_path, rows=rows, modules_to_save=["model.layers.1.input_layernorm"], **TIED_PAIR)
    assert verify(load_config(job.yaml, [start, *overrides.split()]), steps=2, layers=1)


def test_a_chain_of_runs_resumes_exports_and_loads(tmp_path):
    job, adapter, start = adapter_job(tmp_path, modules_to_save=["lm_head"], **PATTERNS)
    keys, straight = f"{start} peft=lora", tmp_path / "straight"
    result = meshtune.train(job.yaml, [*keys.split(), f"output_dir={straight}"])
    job.run(f"{keys} step_scheduler.max_steps=1")
    moved = shutil.move(adapter, tmp_path / "moved")
    meshtune.train(job.output / "config.yaml", [f"{MODEL}={moved}", "step_scheduler.max_steps=2"])
    assert results(job) == results(job, straight)

    final = job.output / "final"
    assert json.loads((final / "adapter_config.json").read_text())["base_model_name_or_path"] == str(job.model)
    assert_is_stock_peft(opened(job.output), job.model, final)
    with pytest.raises(SystemExit, match="2"):
        main(["export", str(straight), "--merge", "-o", str(tmp_path / "merged")])
    assert main(["export", str(straight), "--merge", "-o", str(tmp_path / "merged"), "--base-model", str(moved)]) == 0
    assert main(["export", str(straight), "-o", str(tmp_path / "again")]) == 0
    shutil.rmtree(straight / "checkpoints")
    for model in (reference.load(tmp_path / "merged"), stock(job.model, tmp_path / "again"), result.load_model()):
        torch.testing.assert_close(model(TOKENS).logits, stock(job.model, final)(TOKENS).logits, rtol=0, atol=1e-5)

    with pytest.raises(UserError, match="this run would replace"):
        job.run(f"{MODEL}={job.output} peft=lora overwrite=true")


def test_the_frozen_part_of_an_adapter_is_exported_as_it_was_stored(tmp_path):
    job, _, start = adapter_job(tmp_path)
    job.run(f"{start} peft=lora model.freeze=layers.0 step_scheduler.max_steps=1")
    assert main(["export", str(job.output / "checkpoints/step_1"), "-o", str(tmp_path / "again")]) == 0
    found, final = (load_file(one / "adapter_model.safetensors") for one in (tmp_path / "again", job.output / "final"))
    torch.testing.assert_close(found, final, rtol=0, atol=0)


def test_without_peft_all_of_the_merged_model_trains(tmp_path):
    job, adapter, start = adapter_job(tmp_path, modules_to_save=["lm_head"])
    expected = reference.train(stock(job.model, adapter).merge_and_unload().requires_grad_(), job.batches)
    job.run(start)
    found = reference.Trace(final=dict(reference.load(job.output / "final").named_parameters()))
    assert reference.update_error(found, expected) <= reference.UPDATE_TOLERANCE


def test_keys_at_their_defaults_follow_the_adapter_and_others_have_to_agree(tmp_path, capsys):
    job, adapter, start = adapter_job(tmp_path, target_modules=".*[qv]_proj", use_dora=True)
    agreeing = "peft.dim=4 peft.target_modules=[q_proj,v_proj] peft.dropout=0.1"
    assert main(["plan", "--config", str(job.yaml), start, *agreeing.split(), "--world-size", "2"]) == 0
    assert "tp_size=2" not in capsys.readouterr().out
    for keys, message in {
        "peft.dim=8": "Set peft.dim=4, or leave the key out",
        "peft.target_modules=[q_proj]": "Set peft.target_modules=.*[qv]_proj",
        "peft.modules_to_save=[lm_head]": "Set peft.modules_to_save=[]",
        "peft.use_rslora=true": "Set peft.use_rslora=false",
        "peft=lora distributed.tp_size=2": "tp_size=1",
    }.items():
        assert message in job.refusals([f"{start} {keys}"])[0]
    edit(adapter, bias="all")
    assert "has bias=all" in job.refusals([f"{start} peft=lora"])[0]


def test_a_stored_frozen_weight_is_merged_but_cannot_train_on(tmp_path):
    job, adapter, start = adapter_job(tmp_path, target_modules=["embed_tokens"])
    before, file = fingerprint(opened(adapter)), adapter / "adapter_model.safetensors"
    save_file({key: tensor * 2 for key, tensor in load_file(file).items()}, file)
    assert len({before, fingerprint(opened(adapter)), fingerprint(opened(job.model))}) == 3
    assert_is_stock_peft(opened(adapter), job.model, adapter)
    assert "other values for the frozen model.embed_tokens.weight" in job.refusals([f"{start} peft=lora"])[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "of the type IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights=pissa_niter_4"),
        ({"alora_invocation_tokens": [3]}, "sets alora_invocation_tokens"),
        ({"target_modules": ["q_proj"]}, "no place for, such as model.layers.0.self_attn.v_proj.lora_A"),
        ({"modules_to_save": ["lm_head"]}, "lacks 1 of its weights, such as lm_head.weight"),
        ({"r": 2}, r"has shape \[4, "),
        ({"r": -1}, "has a bad dim"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "./gone"}, "no such folder. Name it in model.base_model"),
    ],
)
def test_what_cannot_be_merged_exactly_is_refused_by_name(tmp_path, changes, message):
    base = save_tiny_model("llama", tmp_path / "base")
    edit(save_adapter(base, tmp_path / "adapter", target_modules=["q_proj", "v_proj"]), **changes)
    with pytest.raises(UserError, match=message):
        list(initial_weights(opened(tmp_path / "adapter"), seed=0))


def test_the_base_may_move_and_the_adapters_own_files_come_first(tmp_path):
    base = save_tiny_model("llama", tmp_path / "base")
    chat_tokenizer().save_pretrained(base)
    adapter = save_adapter(base, tmp_path / "adapter")
    before, moved = fingerprint(opened(adapter)), shutil.move(base, tmp_path / "moved")
    (adapter / "chat_template.jinja").write_text("own")
    (adapter / "generation_config.json").write_text('{"eos_token_id": 7}')
    shutil.copy(moved / "config.json", adapter)
    source = opened(adapter, base_model=str(moved))
    assert (fingerprint(source), source.base_model) == (before, str(moved))
    assert (source.tokenizer.chat_template, source.generation_config().eos_token_id) == ("own", 7)
    chat_tokenizer().save_pretrained(adapter)
    assert opened(adapter, base_model=str(moved)).tokenizer_home.folder == adapter
    with pytest.raises(UserError, match="is for an adapter"):
        opened(moved, base_model=str(moved))


def test_from_the_hub_the_base_is_at_its_recorded_revision(tmp_path):
    base, hub = save_tiny_model("llama", tmp_path / "base"), FakeHub()
    adapter, commit = save_adapter(base, tmp_path / "adapter"), hub.push(base)
    edit(adapter, base_model_name_or_path=NAME, revision=commit)
    hub.push(adapter)
    with hub.serving(tmp_path / "cache"):
        source = opened(NAME)
        assert_is_stock_peft(source, base, adapter)
    assert source.commits[NAME] == commit
