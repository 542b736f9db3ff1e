"""FP8 and quantization-aware training, against torchao's own layers, and optimizers with quantized state."""

from dataclasses import replace

import torch
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.quantization import qat
from transformers import AutoModelForCausalLM, HunYuanMoEV1Config

from meshtune import load_config
from meshtune.components.config.quantization import Fp8Config, QatConfig
from meshtune.components.model.patching import rounding
from meshtune.recipes.verify import verify
from tests import reference
from tests.harness import Job, results
from tests.ranks import run_on_ranks
from tests.tiny_models import random_pairs, random_rows, write_rows
from tests.unit_tests.generation.helpers import grpo_job

FP8, QAT = "fp8.enabled=true", "qat.enabled=true qat.groupsize=32"
TP, CP, PP = (f"distributed.{axis}_size=2" for axis in ("tp", "cp", "pp"))
# One value that fp32's last bit sends to another FP8 number moves a tiny model's gradients by up to about this.
ONE_OTHER_ROUNDING = 2e-2


def one_step(folder, model="llama_biases", **changes):
    return Job.create(folder, model, random_rows(8), 8, **changes)


def stock_fp8(job, recipe="rowwise_with_gw_hp"):
    model, config = reference.load(job.model), replace(Float8LinearConfig.from_recipe_name(recipe), emulate=True)
    convert_to_float8_training(model.model, config=config)
    return reference.train(model, job.batches)


def worst(found, expected, step=0):
    return max(reference.gradient_errors(found.gradients[step], expected.gradients[step]).values())


def test_fp8_equals_torchao_at_any_micro_batch_and_says_when_it_changes_the_recipe(tmp_path, caplog):
    job = one_step(tmp_path)
    expected = stock_fp8(job)
    assert worst(job.expected(), expected) > 4 * ONE_OTHER_ROUNDING < worst(stock_fp8(job, "tensorwise"), expected)
    for size, recipe in ((1, "rowwise_with_gw_hp"), (8, "tensorwise")):
        found = job.trace(f"{FP8} fp8.recipe_name={recipe} step_scheduler.local_batch_size={size}")
        assert worst(found, expected) < ONE_OTHER_ROUNDING
        assert ("shares scales between tokens" in caplog.text) == (recipe == "tensorwise")


def cut_and_whole(job):
    """The traces, and a matmul whose rows have their large values on one rank, so that the other's underflow."""
    trainer = job.trainer(f"{FP8} {TP}")
    mesh, cast, generator = trainer.mesh.tp, rounding._fp8_cast(emulate=True), torch.Generator().manual_seed(0)
    rows, weight = torch.randn(2, 32, 32, generator=generator) * torch.tensor([1e4] * 16 + [1e-2] * 16)
    own = slice(16 * mesh.get_local_rank(), 16 * mesh.get_local_rank() + 16)
    term = rounding._Fp8Matmul.apply(rows[:, own], weight[:, own], cast, (mesh, None))
    return job.traces([f"{FP8} {TP} distributed.sequence_parallel=true", f"{FP8} {CP}", f"{FP8} {PP}"]), term


def test_fp8_on_two_ranks(tmp_path):
    job = one_step(tmp_path)
    (traces, large), (_, small) = run_on_ranks(2, cut_and_whole, job)
    assert max(worst(trace, stock_fp8(job)) for trace in traces) < ONE_OTHER_ROUNDING
    assert large.all() and small.abs().max() < 1e-9 * large.abs().max() and (small == 0).float().mean() > 0.9


def test_fp8_on_three_ranks_with_uneven_and_empty_shards(tmp_path):
    job = one_step(tmp_path)
    by_rank = run_on_ranks(3, job.traces, [FP8, f"{FP8} peft.dim=2"])
    assert worst(by_rank[0][0], stock_fp8(job)) < ONE_OTHER_ROUNDING
    assert worst(by_rank[0][1], job.trace(f"{FP8} peft.dim=2")) < ONE_OTHER_ROUNDING
    assert 0 in by_rank[2][1].held.values()


def test_verify_measures_its_tolerance_and_still_sees_a_fault(tmp_path, monkeypatch):
    job = one_step(tmp_path)
    pairs = f"method.name=dpo dataset.path={write_rows(tmp_path / 'pairs.jsonl', random_pairs(4))}"
    for keys in (FP8, f"{FP8} {pairs} peft=lora quantization.load_in_4bit=true", f"{QAT} precision=bf16"):
        assert verify(load_config(job.yaml, keys.split()), steps=1), keys
    assert verify(load_config(grpo_job(tmp_path / "grpo").yaml, [FP8, "method.beta=0.1"]), steps=1)
    monkeypatch.setattr(rounding.Rounding, "apply", lambda *_: None)
    for keys in (FP8, QAT):
        assert not verify(load_config(job.yaml, keys.split()), steps=1), keys


def test_a_layer_inside_a_router_is_not_rounded():
    sizes = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 16}
    model = AutoModelForCausalLM.from_config(HunYuanMoEV1Config(num_hidden_layers=1, num_experts=16, **sizes))
    assert type(model.model.layers[0].mlp.gate.wg) is torch.nn.Linear
    for config in (Fp8Config(), QatConfig(groupsize=32)):
        layers = rounding.Rounding(model, config, torch.device("cpu")).layers
        assert "model.layers.0.mlp.shared_mlp.gate_proj" in layers and "model.layers.0.mlp.gate.wg" not in layers


def qat_traces(job):
    """At a rate of 0, because a group's largest weight lies on an edge of the rounding, and its last bit decides."""
    keys = f"{QAT} optimizer.lr=0 qat.fake_quant_after_n_steps=1 qat.quantizer_type="
    return job.traces([f"{keys}int8_dynact_int4weight {CP}", f"{keys}int4_weight_only"])


def test_qat_equals_torchaos_quantizers_from_the_step_that_is_set(tmp_path):
    job = Job.create(tmp_path, rows=random_rows(12), batch_size=6)
    quantizers = [
        qat.Int8DynActInt4WeightQATQuantizer(groupsize=32),
        qat.Int4WeightOnlyQATQuantizer(groupsize=32, inner_k_tiles=2, precision=torch.float32),
    ]
    for found, quantizer in zip(run_on_ranks(2, qat_traces, job)[0], quantizers, strict=True):
        plain, model = reference.load(job.model), reference.load(job.model)
        quantizer.prepare(model.model)
        before, after = (
            reference.train(one, job.batches, optimizer=torch.optim.SGD(one.parameters(), 0)) for one in (plain, model)
        )
        assert worst(found, before) < reference.GRADIENT_TOLERANCE
        assert worst(found, after, step=1) < ONE_OTHER_ROUNDING < worst(found, before, step=1) / 4


def test_what_cannot_work_is_refused(tmp_path):
    job = one_step(tmp_path, "deepseek_v3", qk_rope_head_dim=16)
    plan = '{"q_b_proj":"colwise","kv_b_proj":"colwise","o_proj":"rowwise"}'
    cases = {
        f"{QAT} {FP8}": "does not work with fp8",
        f"{QAT} peft=lora": "does not work with peft",
        f"{QAT} {TP}": "tp_size=1",
        "qat.enabled=true": "rows that qat.groupsize divides",
        f"{FP8} {TP} distributed.tp_plan={plan}": "to fp8.filter_fqns",
        "optimizer._target_=bitsandbytes.optim.AdamW8bit": "sharding would change the result",
    }
    for message, wanted in zip(run_on_ranks(2, job.refusals, list(cases))[0], cases.values(), strict=True):
        assert wanted in message


def test_an_8_bit_optimizer_resumes_where_it_is_not_sharded(job):
    keys = "optimizer._target_=bitsandbytes.optim.AdamW8bit"
    job.run(f"{keys} output_dir={job.folder}/unbroken")
    for steps in (1, 3):
        job.run(f"{keys} step_scheduler.max_steps={steps}")
    assert results(job) == results(job, job.folder / "unbroken")
