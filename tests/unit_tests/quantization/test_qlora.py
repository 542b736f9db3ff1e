import weakref

import peft
import pytest
import torch
from bitsandbytes import functional
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import meshtune
from meshtune import UserError, load_config
from meshtune.cli import main
from meshtune.components.model.quantization import nf4
from meshtune.components.model.quantization.packing import Packing
from meshtune.components.parallel import shards
from meshtune.recipes.evaluate import evaluate
from meshtune.recipes.verify import verify
from tests import reference
from tests.harness import Job, record
from tests.ranks import run_on_ranks
from tests.tiny_models import random_pairs, random_rows, save_tiny_model, write_rows
from tests.unit_tests.generation.helpers import grpo_job
from tests.unit_tests.model.test_lora import LORA, TOKENS, traces_with_nonzero_b

NF4 = "quantization.load_in_4bit=true"
TP, CP, PP, EP = (f"distributed.{axis}_size=2" for axis in ("tp", "cp", "pp", "ep"))
SP, AC = "distributed.sequence_parallel=true", "distributed.activation_checkpointing=true"

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def job_of(folder, model):
    return Job.create(folder / model, model, random_rows(7), 6)


def stock_4bit(folder, double=True):
    """In training mode, because `eval` repacks the weights on some CPUs."""
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=double)
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "device_map": "cpu"}
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=torch.float32, **options
    ).train()


def stock_qlora(job, initial, double=True, **settings):
    model = stock_4bit(job.model, double)
    for weight in (weight for weight in model.parameters() if weight.ndim == 3):  # Stock code leaves experts out.
        quantized = functional.quantize_4bit(weight.data, compress_statistics=double, quant_type="nf4")
        weight.data = functional.dequantize_4bit(*quantized)
    config = peft.LoraConfig(r=4, lora_alpha=8, **{"target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(model, config).get_base_model()
    with torch.no_grad():
        for name, value in initial.items():
            model.get_parameter(name).copy_(value)
    return reference.train(model, job.batches)


@pytest.mark.parametrize(
    ("model", "double", "rest"),
    [("llama_9_heads", True, ""), ("llama_biases", False, AC), ("gpt2", True, ""), ("mixtral", True, "")],
)
def test_one_process_equals_stock_bitsandbytes_and_peft(tmp_path, model, double, rest):
    job = job_of(tmp_path, model)
    (trace,) = traces_with_nonzero_b(job, [f"{NF4} quantization.bnb_4bit_use_double_quant={double} {rest}"])
    reference.assert_same_training(trace, stock_qlora(job, trace.initial, double))


def traces_and_weights(cases):
    """With each trace, the quantized weights as the ranks hold them together."""
    found = []
    for job, overrides in cases:
        sharder = job.trainer(f"{LORA} {NF4} {overrides} precision=bf16").engine.sharder if not overrides else None
        weights = sharder and {name: sharder.whole(name) for name in sharder.packings}
        found.append((*traces_with_nonzero_b(job, [f"{NF4} {overrides}"]), weights))
    return found


@pytest.mark.parametrize(
    ("world_size", "cases"),
    [
        (2, {"llama_9_heads": ["", f"{TP} {SP}", f"{CP} {AC}", PP], "gpt2": [TP], "mixtral": [f"{EP} {AC}"]}),
        (4, {"phi3": [TP], "mixtral": [EP]}),
    ],
    ids=["two", "four"],
)
def test_no_layout_changes_it(tmp_path, world_size, cases):
    jobs = {model: job_of(tmp_path, model) for model in cases}
    listed = [(jobs[model], layout) for model, layouts in cases.items() for layout in layouts]
    for (job, layout), (trace, weights) in zip(
        listed, run_on_ranks(world_size, traces_and_weights, listed)[0], strict=True
    ):
        reference.assert_same_training(trace, stock_qlora(job, trace.initial), f"{job.folder.name} {layout}")
        stock = reference.load(job.model)
        for name, weight in (weights or {}).items():
            assert torch.equal(weight, nf4.rounded(stock.get_parameter(name.replace(".base_layer", "")), True))


def gathered_bytes(job):
    """What a block computes with under FSDP2 in bf16, when every pair of bytes would be a NaN in that dtype."""
    trainer = job.trainer(f"{LORA} {NF4} precision=bf16")
    sharder, seen = trainer.engine.sharder, []
    for name in sharder.packings:
        shards.local(sharder.tensors[name])[:, :-4] = torch.tensor([0x81, 0x7F] * 16)
    block = sharder.model.model.model.layers[0]
    block.register_forward_pre_hook(lambda *_: seen.append(block.mlp.up_proj.base_layer.weight.data.clone()))
    return (
        trainer.compute_gradients(1).loss,
        seen[0],
        sharder.everywhere("model.layers.0.mlp.up_proj.base_layer.weight", None),
    )


def test_the_sharder_leaves_the_bytes_alone(job):
    loss, seen, stored = run_on_ranks(2, gathered_bytes, job)[0]
    assert (
        loss > 1 and torch.equal(seen.byte(), stored) and stored[:, :-4].contiguous().view(torch.bfloat16).isnan().all()
    )


@pytest.mark.parametrize("model", ["llama_9_heads", "mixtral"])
def test_no_unpacked_weight_outlives_its_block(tmp_path, model, monkeypatch):
    trainer = job_of(tmp_path, model).trainer(f"{LORA} {NF4}")
    sharder, alive, most, unpack = trainer.engine.sharder, weakref.WeakSet(), [], Packing.unpack
    assert {name.split(".")[2] for name in sharder.packings} == {"0", "1"}
    assert ("model.layers.0.mlp.experts.base_layer.base_layer.down_proj" in sharder.packings) == (model == "mixtral")
    assert all(sharder.tensors[name].nbytes <= 0.57 * sharder.shapes[name].numel() for name in sharder.packings)

    def watched(*arguments, **options):
        weight = unpack(*arguments, **options)
        alive.add(weight.untyped_storage())
        most.append(len(alive))
        return weight

    monkeypatch.setattr(Packing, "unpack", watched)
    job_of(tmp_path, model).trainer(f"{LORA} {NF4}").compute_gradients(1)
    assert max(most) == len(sharder.packings) // 2


def test_the_adapter_is_one_of_the_rounded_weights_wherever_it_goes(tmp_path, capsys):
    job = job_of(tmp_path, "llama")
    keys = f"{LORA} {NF4} optimizer.lr=0.02 validation_dataset.path={job.folder}/rows.jsonl".split()
    job.run(" ".join([*keys, "step_scheduler.max_steps=1"]))
    result = meshtune.train(job.yaml, keys)
    stock = peft.PeftModel.from_pretrained(stock_4bit(job.model), job.output / "final", is_trainable=True).train()
    expected = stock(TOKENS).logits
    assert job.metrics("val_loss")[-1]["val_loss"] == pytest.approx(
        reference.mean_loss(stock, job.rows).item(), rel=1e-5
    )
    assert (
        expected - peft.PeftModel.from_pretrained(reference.load(job.model), job.output / "final")(TOKENS).logits
    ).abs().max() > 0.02

    models = [result.load_model()]
    for index, source in enumerate([job.output, job.output / "final"]):
        assert main(["export", str(source), "-o", str(tmp_path / str(index)), "--merge"]) == 0
        models.append(reference.load(tmp_path / str(index)))
    for model in models:
        torch.testing.assert_close(model(TOKENS).logits, expected, rtol=0, atol=2e-5)
    for model in (job.output, job.output / "final", tmp_path / "0"):
        found = evaluate(str(model), load_config(job.yaml, keys))["val_loss"]
        assert found == pytest.approx(job.metrics("val_loss")[-1]["val_loss"], rel=1e-5)
    assert "BitsAndBytesConfig(load_in_4bit=True" in (job.output / "final/README.md").read_text()

    for rest in (LORA, ""):  # Training it on, and training all weights from it.
        trainer = job.trainer(f"model.pretrained_model_name_or_path={job.output} {rest}")
        assert bool(trainer.engine.sharder.packings) == bool(rest)
        assert record(trainer).losses[0] == pytest.approx(reference.mean_loss(stock, job.batches[0]).item(), rel=1e-5)
    assert verify(load_config(job.yaml, [f"model.pretrained_model_name_or_path={job.output}", "peft=lora"]), steps=1)
    with pytest.raises(UserError, match="quantization"):
        job.run(" ".join([*keys, "quantization=null"]))


def test_training_an_adapter_on_keeps_its_quantization(tmp_path):
    job, second = job_of(tmp_path, "llama"), tmp_path / "second"
    job.run(f"{LORA} quantization.bnb_4bit_use_double_quant=false")
    keys = f"{LORA} {NF4} model.pretrained_model_name_or_path={job.output} output_dir={second}"
    keys += f" validation_dataset.path={job.folder}/rows.jsonl"
    loss = reference.mean_loss(meshtune.train(job.yaml, keys.split()).load_model(), job.rows).item()
    assert loss == pytest.approx(job.metrics("val_loss", second)[-1]["val_loss"], rel=1e-6)
    others = [f"{keys} quantization.{key}" for key in ("experts=false", "llm_int8_skip_modules=[q_proj]")]
    for message, fix in zip(job.refusals(others), ("experts=true", "llm_int8_skip_modules=[]"), strict=True):
        assert f"Set quantization.{fix}" in message


@pytest.mark.parametrize("model", ["llama", "gpt2"])
def test_dora_starts_as_the_quantized_model(tmp_path, model):
    job = job_of(tmp_path, model)
    expected = reference.mean_loss(stock_4bit(job.model), job.batches[0]).item()
    assert job.trace(f"{LORA} {NF4} peft.use_dora=true").losses[0] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("keys", ["", NF4], ids=["lora", "qlora"])
def test_verify_in_bf16_with_adapters_on_the_routers(tmp_path, keys):
    job = Job.create(tmp_path, "mixtral", random_rows(4), 2, num_experts_per_tok=4)
    assert verify(load_config(job.yaml, f"{LORA} precision=bf16 {keys}".split()), steps=2)


def test_a_teacher_in_4_bits(tmp_path, job):
    teacher = save_tiny_model("qwen3", tmp_path / "teacher")
    keys = f"method.name=distill method.teacher={teacher}"
    keys += " quantization.load_in_4bit=false quantization.reference_in_4bit=true"
    stock = stock_4bit(teacher)
    expected = job.expected(method=lambda model, rows: reference.distill_loss(model, rows, stock))
    reference.assert_same_training(job.trace(keys), expected)
    assert verify(load_config(job.yaml, keys.split()), steps=1)


def test_verify_covers_it_with_other_methods_and_options(tmp_path, monkeypatch):
    job = job_of(tmp_path, "llama")
    pairs = f"method.name=dpo dataset.path={write_rows(tmp_path / 'pairs.jsonl', random_pairs(4))}"
    for rest in (f"{pairs} peft.use_dora=true", "peft.modules_to_save=[up_proj] precision=bf16"):
        assert verify(load_config(job.yaml, f"{LORA} {NF4} {rest}".split()), steps=2)
    sampling = grpo_job(tmp_path / "grpo")
    assert verify(load_config(sampling.yaml, f"{LORA} {NF4} method.beta=0.1".split()), steps=2)
    monkeypatch.setattr(nf4, "BLOCK", 128)
    assert not verify(load_config(job.yaml, f"{LORA} {NF4}".split()), steps=1)


def test_what_cannot_work_is_refused(job):
    cases = {NF4: "Add peft=lora", f"{LORA} {NF4} distributed.strategy=megatron_fsdp": "cannot hold weights in NF4"}
    cases[f"{LORA} quantization.reference_in_4bit=true"] = "needs a method.reference"
    for message, wanted in zip(job.refusals(cases), cases.values(), strict=True):
        assert wanted in message


def test_a_model_that_reads_a_weight_from_outside_its_block_is_refused(job, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaModel

    forward = LlamaModel.forward

    def peeking(self, *arguments, **options):
        output = forward(self, *arguments, **options)
        output.last_hidden_state = output.last_hidden_state * self.layers[0].mlp.up_proj.weight.float().std()
        return output

    monkeypatch.setattr(LlamaModel, "forward", peeking)
    assert "Weights in NF4 would not be exact" in job.refusals([f"{LORA} {NF4}"])[0]
