"""`make gpu-check` runs these. Without a GPU they run at toy sizes, on kernels that are traced but not generated."""

import importlib.util

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.llama import modeling_llama
from transformers.utils import ModelOutput

from meshtune import load_config
from meshtune.components.device import matmul
from meshtune.recipes.verify import BF16_MARGIN, verify
from tests import reference
from tests.harness import Job, record
from tests.kernels import (
    DISTILLING,
    EVERY_KERNEL,
    KERNELS,
    compile_on_the_cpu,
    count_calls,
    graphs_compiled,
    variants_tried,
)
from tests.ranks import run_in_fresh_process
from tests.sweeps import exhaustive
from tests.tiny_models import random_rows, save_tiny_model, write_rows
from tests.tokenizers import plain_tokenizer
from tests.unit_tests.generation.helpers import grpo_job

ON_GPU = torch.cuda.device_count() > 0
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
pytestmark = pytest.mark.uses_gpu_if_any

# The head sizes of Llama-3.1-8B, Gemma-2, Mixtral and gpt-oss. Every token goes to every expert, because a choice
# that rounding has changed would hide any fault in the gradients.
MODELS = {
    "llama": {"head_dim": 128},
    "gemma2": {"head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 200, "attn_logit_softcapping": 2.0},
    "mixtral": {"head_dim": 128, "num_experts_per_tok": 4},
    "gpt_oss": {"head_dim": 64, "num_experts_per_tok": 4},
}
UNUSED = {"mixtral": {"activation"}, "gpt_oss": {"activation", "rope"}}
LONGEST = 900 if ON_GPU else 290
BF16 = f"precision=bf16 step_scheduler.token_budget={LONGEST * 3 // 2}"


@pytest.fixture
def calls(monkeypatch):
    if not ON_GPU:
        compile_on_the_cpu(monkeypatch)
    return count_calls(monkeypatch)


def long_job(folder, model):
    """Two steps of several micro-batches, whose samples span several tiles and share prefixes."""
    changes = MODELS[model] | ({} if ON_GPU else {"head_dim": 16})
    return Job.create(folder, model, rows=random_rows(10, longest=LONGEST), batch_size=5, **changes)


def stock_model(job, dtype, adapters):
    options = {"dtype": dtype, "attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(job.model, **options).train()
    if adapters:
        config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        model = peft.get_peft_model(model, config, autocast_adapter_dtype=False).get_base_model()
        model.load_state_dict(adapters, strict=False)
    return model


def assert_right_but_for_bf16(job, trace):
    """Every gradient of both steps, by the measure of how far stock bf16 is from stock fp32."""
    adapters = {name: weight for name, weight in trace.initial.items() if "lora_" in name}
    expected = reference.train(stock_model(job, torch.float32, adapters), job.batches)
    rounded = reference.train(stock_model(job, torch.bfloat16, adapters), job.batches[:1])
    limit = BF16_MARGIN * max(reference.gradient_errors(rounded.gradients[0], expected.gradients[0]).values())
    assert limit < 0.3, "this model rounds too much to judge by"
    for found, wanted in zip(trace.gradients, expected.gradients, strict=True):
        assert not {
            name: error for name, error in reference.gradient_errors(found, wanted).items() if not error < limit
        }
    assert trace.losses == pytest.approx(expected.losses, rel=2e-3)
    assert trace.norms == pytest.approx(expected.norms, rel=2e-2)


def assert_only_these_kernels_ran(calls, names):
    assert {name for name, count in calls.items() if count} == names
    assert not [name for name in names if None in EVERY_KERNEL[name].variants.values()], "a trial has failed"


@pytest.mark.parametrize("model", ["llama", "gpt_oss", *exhaustive("gemma2", "mixtral")])
def test_bf16_runs_the_compiled_kernels_and_has_the_references_gradients(tmp_path, calls, model):
    job = long_job(tmp_path, model)
    graphs, variants = graphs_compiled(), variants_tried()
    trainer = job.trainer(BF16)
    assert len(trainer.engine.splitter.split(trainer.batches[1])[0]) > 1
    assert_right_but_for_bf16(job, record(trainer))
    assert_only_these_kernels_ran(calls, set(KERNELS) - UNUSED.get(model, set()))
    assert graphs_compiled() - graphs == variants_tried() - variants, "something was compiled outside a trial"
    if ON_GPU:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            trainer.compute_gradients(1)
        launched = {event.name for event in profile.events()}
        assert any(name.startswith("triton_tem") and "flex_attention_backward" in name for name in launched)
        assert not [name for name in launched if "scaled_dot_product" in name]


def test_a_model_that_is_imported_in_mid_run_has_nothing_compiled_outside_a_trial(tmp_path, calls):
    trainer = long_job(tmp_path, "llama").trainer(BF16)
    trainer.compute_gradients(1)
    graphs, variants = graphs_compiled(), variants_tried()
    type("LateOutput", (ModelOutput,), {})
    trainer.compute_gradients(2)
    assert graphs_compiled() - graphs == variants_tried() - variants


def test_lora_with_activation_checkpointing(tmp_path, calls):
    job = long_job(tmp_path, "llama")
    trainer = job.trainer(f"{BF16} peft.dim=16 distributed.activation_checkpointing=true")
    generator, shapes = torch.Generator().manual_seed(0), trainer.engine.sharder.shapes
    trainer.engine.sharder.load(
        (name, 0.02 * torch.randn(shapes[name], generator=generator)) for name in shapes if "lora_B" in name
    )
    assert_right_but_for_bf16(job, record(trainer))
    assert_only_these_kernels_ran(calls, set(KERNELS))


def test_lora_with_new_tokens(tmp_path, calls):
    known = len(plain_tokenizer())
    rows = [{"input_ids": [known + n % 2 if n < 20 else n for n in row["input_ids"]]} for row in random_rows(6)]
    job = Job.create(tmp_path, rows=rows, batch_size=3, vocab_size=known, head_dim=128 if ON_GPU else 16)
    plain_tokenizer().save_pretrained(job.model)
    assert verify(load_config(job.yaml, [*BF16.split(), "peft=lora", "model.new_tokens=[<a>,<b>]"]), steps=2)
    assert_only_these_kernels_ran(calls, set(KERNELS))


def test_compiled_blocks_keep_the_attention_kernel(tmp_path, calls, monkeypatch):
    if not ON_GPU:
        compile_ = torch.compile
        monkeypatch.setattr(torch, "compile", lambda *args, **rest: compile_(*args, **rest | {"backend": "aot_eager"}))
    job = long_job(tmp_path, "llama")
    assert_right_but_for_bf16(job, job.trace(f"{BF16} compile.enabled=true"))
    assert_only_these_kernels_ran(calls, {"attention", "log_sums", "logits_gradient"})


def test_the_general_attention_kernel_in_bf16(tmp_path, calls, monkeypatch):
    monkeypatch.setattr(KERNELS["attention"], "variant", lambda *_: None, raising=False)
    job = long_job(tmp_path, "llama")
    assert_right_but_for_bf16(job, job.trace(BF16))
    assert not calls["attention"]


def test_validation_resuming_and_export(tmp_path, calls):
    job, held_out = long_job(tmp_path, "llama"), random_rows(3, seed=5, longest=LONGEST)
    run = f"{BF16} validation_dataset.path={write_rows(tmp_path / 'held_out.jsonl', held_out)}"
    job.run(f"{run} step_scheduler.max_steps=1")
    job.run(f"{run} step_scheduler.max_steps=2")
    assert_only_these_kernels_ran(calls, set(KERNELS))
    final, expected = reference.load(job.output / "final"), job.expected()
    assert [line["loss"] for line in job.metrics()] == pytest.approx(expected.losses, rel=2e-3)
    assert job.metrics("val_loss")[-1]["val_loss"] == pytest.approx(
        reference.mean_loss(final, held_out).item(), rel=2e-3
    )
    # Against an unbroken run in bf16, so that a lost optimizer state shows. A GPU sums some gradients in any order.
    exported = reference.Trace(final=dict(final.named_parameters()))
    assert reference.update_error(exported, job.trace(BF16)) < (2e-2 if ON_GPU else 1e-6)


@pytest.mark.parametrize("budget", [LONGEST * 3, *exhaustive(LONGEST // 2)], ids=["pairs whole", "pairs split"])
def test_dpo(tmp_path, calls, budget):
    rows = random_rows(12, longest=LONGEST)
    pairs = [{"chosen": rows[index], "rejected": rows[index + 6]} for index in range(6)]
    job = Job.create(tmp_path, rows=pairs, batch_size=3, head_dim=128 if ON_GPU else 16)
    # A small beta, since a margin sums the rounding of hundreds of tokens.
    keys = f"precision=bf16 step_scheduler.token_budget={budget} method.name=dpo method.beta=0.01"
    assert verify(load_config(job.yaml, keys.split()), steps=2)
    assert_only_these_kernels_ran(calls, set(KERNELS))


@pytest.mark.parametrize("method", ["reward", "distill", *exhaustive("simpo", "orpo", "kto")])
def test_the_other_methods(tmp_path, calls, method):
    rows = [row | {"label": index % 2} for index, row in enumerate(random_rows(6, longest=LONGEST))]
    keys, kernels = f"{BF16} method.name={method}", set(KERNELS)
    if method == "kto":
        keys += " method.beta=0.01"
    elif method == "distill":
        teacher = save_tiny_model("llama", tmp_path / "teacher", vocab_size=136, head_dim=128 if ON_GPU else 16)
        keys += f" method.teacher={teacher} method.divergence=jsd method.kd_ratio=0.9 dataset.ignore_columns=[label]"
        kernels = DISTILLING
    else:
        rows = [{"chosen": rows[index], "rejected": rows[index - 1]} for index in range(4)]
        kernels -= {"log_sums", "logits_gradient"} if method == "reward" else set()
    job = Job.create(tmp_path, rows=rows, batch_size=len(rows) // 2, head_dim=128 if ON_GPU else 16)
    assert verify(load_config(job.yaml, keys.split()), steps=2)
    assert_only_these_kernels_ran(calls, kernels)


@pytest.mark.parametrize("model", ["llama", "gemma2", "gpt_oss"] if ON_GPU else ["llama"])
def test_grpo_and_its_sampler(tmp_path, calls, model):
    """`verify` holds the sampler's log-probabilities to the reference's too."""
    rows = [{"input_ids": row["input_ids"], "bonus": 0} for row in random_rows(5, longest=LONGEST)]
    job = grpo_job(tmp_path, model, rows, **MODELS[model] | ({} if ON_GPU else {"head_dim": 16}))
    assert verify(load_config(job.yaml, [*BF16.split(), "method.beta=0.1", "generation.temperature=0.8"]), steps=2)
    assert_only_these_kernels_ran(calls, set(KERNELS) - UNUSED.get(model, set()))


@pytest.mark.exhaustive
def test_verify_passes(tmp_path, calls):
    assert verify(load_config(long_job(tmp_path, "llama").yaml, BF16.split()), steps=2)
    assert calls["attention"]


@pytest.mark.parametrize(("model", "setting"), [("phi3", "resid_pdrop"), *exhaustive(("llama", "attention_dropout"))])
def test_keyed_dropout_keeps_the_kernels_and_draws_the_references_masks(tmp_path, calls, caplog, model, setting):
    sizes = {"rows": random_rows(6, longest=LONGEST), "batch_size": 3, "head_dim": 128 if ON_GPU else 16}
    job = Job.create(tmp_path, model, **sizes | {setting: 0.1})
    assert verify(load_config(job.yaml, [*BF16.split(), "peft=lora", "peft.dropout=0.1"]), steps=2)
    assert calls["norm"] and calls["rope"] and bool(calls["attention"]) == ("attention" not in setting)
    assert "cannot be" not in caplog.text


def test_muon_with_groups_and_frozen_weights(tmp_path):
    job = long_job(tmp_path, "mixtral") if ON_GPU else Job.create(tmp_path, "mixtral", num_experts_per_tok=4)
    keys = "optimizer._target_=torch.optim.Muon model.freeze=[embed_tokens,input_layernorm]"
    groups = "param_groups=[{match: experts, lr: 2e-3}]"
    assert verify(load_config(job.yaml, [*BF16.split(), *keys.split(), groups]), steps=2)


@pytest.mark.parametrize("model", ["llama", "mixtral"] if ON_GPU else ["mixtral"])
def test_qlora_with_adapters_on_the_experts(tmp_path, calls, model):
    keys = f"{BF16} peft.dim=4 quantization.load_in_4bit=true"
    assert verify(load_config(long_job(tmp_path, model).yaml, keys.split()), steps=2)
    assert_only_these_kernels_ran(calls, {*KERNELS, "nf4"} - UNUSED.get(model, set()))


@pytest.mark.parametrize("keys", ["fp8.enabled=true", "qat.enabled=true qat.groupsize=32"], ids=["fp8", "qat"])
def test_layers_that_round(job, keys):
    if ON_GPU and torch.cuda.get_device_capability() < (8, 9):
        keys += " fp8.emulate=true"
    assert verify(load_config(job.yaml, ["precision=bf16", *keys.split()]), steps=1)


@needs_gpu
def test_gradients_are_summed_inside_the_matmul():
    assert matmul._matmul_can_add(torch.device("cuda", 0))


@needs_gpu
@pytest.mark.parametrize("model", ["llama", "qwen3", "mixtral", "gpt2", "gemma2", "mistral"])
def test_fp32_equals_the_reference_though_tf32_is_on(tmp_path, model):
    job = Job.create(tmp_path, model)
    expected = job.expected()
    torch.set_float32_matmul_precision("high")
    try:
        trainer = job.trainer("step_scheduler.token_budget=40")
        trace = record(trainer)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert trainer.mesh.device.type == "cuda" and trainer.engine.splitter.flat
    reference.assert_same_training(trace, expected)


def trace_with_transformer_engine_norms(job, overrides):
    from transformer_engine.pytorch import RMSNorm

    modeling_llama.LlamaRMSNorm = lambda size, eps: RMSNorm(size, eps=eps)
    return job.trace(overrides)


@needs_gpu
@pytest.mark.parametrize("strategy", ["fsdp2", "megatron_fsdp"])
def test_transformer_engines_norms_find_their_parameters(job, strategy):
    if importlib.util.find_spec("transformer_engine") is None:
        pytest.skip("needs Transformer Engine")
    overrides = f"precision=bf16 distributed.strategy={strategy}"
    found = run_in_fresh_process(trace_with_transformer_engine_norms, job, overrides)
    assert max(reference.gradient_errors(found.gradients[0], job.expected().gradients[0]).values()) < 0.1
