import json
import re

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, PhimoeConfig

from meshtune import UserError, load_config
from meshtune.cli import main
from meshtune.components.checkpoint.storage import Reader
from meshtune.components.parallel import shards
from meshtune.recipes.verify import verify
from tests import reference
from tests.harness import Job, held_share, record
from tests.ranks import run_on_ranks
from tests.sweeps import exhaustive
from tests.tiny_models import random_rows

LORA = "peft.dim=4 peft.alpha=8 step_scheduler.local_batch_size=2"
TP, CP, SP = "distributed.tp_size=2", "distributed.cp_size=2", "distributed.sequence_parallel=true"
MEGATRON, DDP = "distributed.strategy=megatron_fsdp", "distributed.strategy=ddp"
HF_PLAN, AC = "distributed.use_hf_tp_plan=true", "distributed.activation_checkpointing=true"
OWN_PLAN = 'distributed.tp_plan={"[qkv]_proj":"colwise","o_proj":"rowwise","down_proj":"rowwise_split_input"}'
TOKENS = torch.arange(3, 19)[None]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def traces_with_nonzero_b(job, cases):
    traces = []
    for case in cases:
        trainer = job.trainer(f"{LORA} {case}")
        generator, shapes = torch.Generator().manual_seed(0), trainer.engine.sharder.shapes
        trainer.engine.sharder.load(
            (name, 0.1 * torch.randn(shapes[name], generator=generator))
            for name in shapes
            if re.search("lora_B|lora_embedding", name)
        )
        traces.append(record(trainer))
    return traces


def stock_training(job, initial, **settings):
    """Stock peft from the same adapters. Everything that is not an adapter starts from peft's own values."""
    config = peft.LoraConfig(r=4, lora_alpha=8, **{"target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(reference.load(job.model), config).get_base_model()
    model.load_state_dict(
        {name: value for name, value in initial.items() if "lora_" in name and "magnitude" not in name}, strict=False
    )
    trace = reference.train(model, job.batches)
    for tensors in (trace.initial, trace.final, *trace.gradients):
        for name in list(tensors):
            tensors[name.replace(".modules_to_save.default", "")] = tensors.pop(name)
    return trace


def check(job, world_size, cases, **settings):
    by_rank = run_on_ranks(world_size, traces_with_nonzero_b, job, cases)
    expected = stock_training(job, by_rank[0][0].initial, **settings)
    for case, found in zip(cases, by_rank[0], strict=True):
        torch.testing.assert_close(found.initial, expected.initial, rtol=0, atol=1e-6)
        reference.assert_same_training(found, expected, case)
    return by_rank


def short_job(folder, model):
    return Job.create(folder, model, rows=random_rows(7), batch_size=6)


@pytest.mark.parametrize(
    ("world_size", "cases"),
    [
        (1, [""]),
        (2, ["", DDP, MEGATRON, CP, f"{CP} {MEGATRON} {AC}"]),
        (2, [f"{TP} {plan} {rest}" for plan in ("", HF_PLAN, OWN_PLAN) for rest in ("", f"{SP} {MEGATRON}")]),
        (4, ["distributed.dp_replicate_size=2", f"{TP} {SP} {AC}", f"{TP} {MEGATRON}", f"{TP} {CP} {SP}"]),
    ],
    ids=["alone", "sharders", "plans", "four-ranks"],
)
def test_lora_equals_stock_peft_on_every_layout(tmp_path, world_size, cases):
    by_rank = check(short_job(tmp_path, "qwen3"), world_size, cases)
    for case, traces in zip(cases, zip(*by_rank, strict=True), strict=True):
        copies = 2 if DDP in case or "replicate" in case else 1
        of_adapter = [held_share(trace, "q_proj.lora_B") for trace in traces]
        of_base = [trace.held["model.layers.0.self_attn.q_proj.base_layer.weight"] for trace in traces]
        for shares in (of_adapter, of_base):
            assert sum(shares) == pytest.approx(copies), case
            assert TP not in case or max(shares) <= 0.5, case


@pytest.mark.parametrize("model", ["gpt2", "mixtral", *exhaustive("llama_9_heads", "llama_biases", "phi3")])
def test_lora_on_other_architectures(tmp_path, model):
    check(short_job(tmp_path, model), 2, [f"{TP} {SP}", f"{TP} {MEGATRON}"])


OPTIONS = {
    "rslora": {"use_rslora": True, "target_modules": ["q_proj", "o_proj"]},
    "excluded": {"exclude_modules": ["layers.0.mlp.up_proj"]},
    "tied head saved": {"modules_to_save": ["lm_head", "model.norm"]},
    "tied embedding saved": {"modules_to_save": ["embed_tokens", "down_proj"]},
    "tied pair adapted": {"target_modules": ["embed_tokens", "lm_head", "v_proj"]},
    "dora": {"use_dora": True},
}
# Saving a module excludes it too, and a tie is undone in one way from either end.
MORE_OF_THE_SAME = ("excluded", "tied embedding saved")


def as_overrides(settings):
    return " ".join(f"peft.{key}={json.dumps(value, separators=(',', ':'))}" for key, value in settings.items())


@pytest.mark.parametrize(
    "option", [*(one for one in OPTIONS if one not in MORE_OF_THE_SAME), *exhaustive(*MORE_OF_THE_SAME)]
)
def test_options_mean_what_they_mean_in_peft(tmp_path, option):
    layouts = ["", f"{MEGATRON} {CP}"] if option == "dora" else ["", f"{TP} {SP}"]
    cases = [f"{as_overrides(OPTIONS[option])} {layout}" for layout in layouts]
    check(short_job(tmp_path, "llama"), 2, cases, **OPTIONS[option])


@pytest.mark.parametrize(
    ("model", "option"),
    [
        *(("llama", option) for option in ("rslora", "tied head saved", "tied pair adapted")),
        ("gpt2", "dora"),
        ("mixtral", None),
        *exhaustive(*(("llama", option) for option in (*MORE_OF_THE_SAME, "dora"))),
    ],
)
def test_the_adapter_and_the_merged_model_load_in_stock_libraries(tmp_path, model, option):
    job, overrides = (
        short_job(tmp_path, model),
        f"{LORA} {AC} {as_overrides(OPTIONS.get(option, {}))} optimizer.lr=0.02",
    )
    run_on_ranks(2, job.run, overrides if option == "dora" else f"{overrides} {TP}")
    trainer = job.trainer(overrides)
    record(trainer)
    config = peft.LoraConfig(r=4, lora_alpha=8, **{"target_modules": "all-linear"} | OPTIONS.get(option, {}))
    trained = peft.get_peft_model(reference.load(job.model), config).get_base_model()
    for name, weight in trained.named_parameters():
        if weight.requires_grad:
            weight.data = trainer.engine.sharder.whole(name.replace(".modules_to_save.default", ""))
    expected = trained(TOKENS).logits
    assert (expected - reference.load(job.model)(TOKENS).logits).abs().max() > 0.05

    assert main(["export", str(job.output), "-o", str(tmp_path / "merged"), "--merge"]) == 0
    assert main(["export", str(job.output), "-o", str(tmp_path / "adapter")]) == 0
    merged, report = AutoModelForCausalLM.from_pretrained(tmp_path / "merged", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    adapted = [
        peft.PeftModel.from_pretrained(reference.load(job.model), folder)
        for folder in (job.output / "final", tmp_path / "adapter")
    ]
    for loaded in (merged, *adapted):
        torch.testing.assert_close(loaded(TOKENS).logits, expected, rtol=0, atol=1e-4)


def frozen_footprint(job, overrides):
    trainer = job.trainer(f"{LORA} precision=bf16 {overrides}")
    trace = record(trainer)
    frozen = [tensor for name, tensor in trainer.engine.sharder.tensors.items() if "lora_" not in name]
    assert {(shards.local(tensor).dtype, tensor.grad) for tensor in frozen} == {(torch.bfloat16, None)}
    assert {shard.dtype for shard in trainer.engine.optimizer.state} == {torch.float32}
    assert len(trainer.engine.optimizer.state) == len(trainer.engine.sharder.tensors) - len(frozen)
    return trace.losses


@pytest.mark.parametrize("overrides", ["", MEGATRON])
def test_frozen_weights_have_no_master_copy_gradient_or_optimizer_state(job, overrides):
    assert run_on_ranks(2, frozen_footprint, job, overrides)[0] == pytest.approx(job.trace(LORA).losses, rel=1e-2)


def test_checkpoints_hold_only_the_adapters_and_resume_on_another_layout(job):
    job.run(f"{LORA} output_dir={job.folder}/unbroken")
    run_on_ranks(2, job.run, f"{LORA} {TP} step_scheduler.max_steps=1")
    assert all("lora_" in key for key in Reader(job.output / "checkpoints/step_1").described())
    run_on_ranks(2, job.run, f"{LORA} {MEGATRON}")
    adapters = [
        load_file(folder / "final/adapter_model.safetensors") for folder in (job.output, job.folder / "unbroken")
    ]
    torch.testing.assert_close(*adapters, rtol=0, atol=1e-6)


def test_adapters_start_from_the_seed_alone(job):
    first, other_seed = (job.trace(f"{LORA} seed={seed}").initial for seed in (42, 1))
    fewer = job.trace(f"{LORA} peft.target_modules=v_proj").initial
    name = "model.layers.1.self_attn.v_proj.lora_A.default.weight"
    assert torch.equal(first[name], fewer[name]) and not torch.equal(first[name], other_seed[name])
    assert not first[name.replace("lora_A", "lora_B")].any()


def test_verify_covers_lora_with_its_dropout(job, caplog):
    overrides = f"{LORA} peft.dropout=0.1 peft.modules_to_save=[lm_head]"
    job.run(overrides)
    assert "Dropout is on (peft.dropout=0.1)" in caplog.text
    assert verify(load_config(job.yaml, overrides.split()))
    assert "all dropout off" not in caplog.text


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("peft.target_modules=[q_proj,v_prj]", "no module 'v_prj'. Did you mean 'v_proj'"),
        ("peft.modules_to_save=[head]", "no module 'head'"),
        ("peft.target_modules=.*nothing", "peft: "),
        (f"peft.use_dora=true {TP}", "tp_size=1"),
    ],
)
def test_mistakes_are_refused(job, overrides, message):
    with pytest.raises(UserError, match=message):
        job.trainer(overrides)


def test_what_peft_would_get_wrong_on_routers_and_experts_is_refused(tmp_path):
    cases = {
        "peft.exclude_modules=[gate]": "peft.exclude_modules: peft adapts model.layers.0.mlp.gate all the same",
        "peft.modules_to_save=[experts]": "peft.modules_to_save: peft adapts model.layers.0.mlp.experts all the same",
        "peft.use_dora=true": "fused experts and routers. Name the layers",
    }
    job = short_job(tmp_path, "mixtral")
    for message, wanted in zip(job.refusals(cases), cases.values(), strict=True):
        assert wanted in message
    assert verify(load_config(job.yaml, ["peft.target_modules=[q_proj]", "peft.modules_to_save=[gate]"]), steps=1)


def test_a_router_that_is_a_linear_layer_with_more_outputs_is_refused_with_the_way_out(tmp_path):
    job = short_job(tmp_path, "mixtral")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = PhimoeConfig(vocab_size=127, num_hidden_layers=1, num_local_experts=4, router_jitter_noise=0.0, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(job.model)
    assert "Set peft.exclude_modules=[router]" in job.refusals([LORA])[0]
    assert job.trace(f"{LORA} peft.exclude_modules=[router]").norms[0] > 0
