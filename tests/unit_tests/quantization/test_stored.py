"""Checkpoints that come quantized."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Mxfp4Config

from meshtune import UserError, load_config
from meshtune.cli import main
from meshtune.components.config.schema import ModelConfig
from meshtune.components.model import weights
from meshtune.components.model.quantization.files import StoredQuantization
from meshtune.components.model.source import ModelSource
from meshtune.recipes.verify import verify
from tests import reference
from tests.harness import record
from tests.unit_tests.model.test_lora import LORA, TOKENS
from tests.unit_tests.quantization.test_qlora import NF4, job_of, stock_4bit


def loaded(folder):
    source = ModelSource.open(ModelConfig(pretrained_model_name_or_path=str(folder)))
    return {name: tensor.float() for name, tensor in weights.initial_weights(source, 0)}


def rewrite(folder, change, **settings):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    if settings:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def store_in_fp8(folder, block):
    """Returns the model with the values that the files stand for, worked out block by block."""
    codes_and_scales = {}

    def round_blocks(tensors):
        for key, weight in tensors.items():
            if weight.ndim == 2 and "layers" in key and ".gate." not in key:
                rows, columns = (range(0, size, step) for size, step in zip(weight.shape, block, strict=True))
                codes, scales = torch.zeros(weight.shape), torch.zeros(len(rows), len(columns))
                for i, top in enumerate(rows):
                    for j, left in enumerate(columns):
                        box = slice(top, top + block[0]), slice(left, left + block[1])
                        scales[i, j] = weight[box].abs().max() / 448
                        codes[box] = (weight[box] / scales[i, j]).to(torch.float8_e4m3fn).float()
                        weight[box] = codes[box] * scales[i, j]
                codes_and_scales.update({key: codes.to(torch.float8_e4m3fn), f"{key}_scale_inv": scales})

    rewrite(folder, round_blocks)
    model = AutoModelForCausalLM.from_config(reference.load(folder).config).train()
    model.load_state_dict(reference.load(folder).state_dict())
    rewrite(folder, lambda tensors: tensors.update(codes_and_scales), quant_method="fp8", weight_block_size=block)
    return model


@pytest.mark.parametrize(
    ("model", "block"), [("deepseek_v3", [48, 24]), ("qwen3_moe", [32, 16]), ("llama", [128, 128])]
)
def test_block_fp8_with_whole_and_partial_blocks(tmp_path, model, block):
    job = job_of(tmp_path, model)
    expected = store_in_fp8(job.model, block)
    found = loaded(job.model)
    torch.testing.assert_close(found, {name: expected.state_dict()[name] for name in found}, rtol=0, atol=0)


def test_a_run_from_fp8_exports_plain_weights(tmp_path, capsys):
    job = job_of(tmp_path, "qwen3_moe")
    expected = reference.train(store_in_fp8(job.model, [32, 16]), job.batches)
    job.run()
    assert "quantization_config" not in (job.output / "final/config.json").read_text()
    final = reference.Trace(final=dict(reference.load(job.output / "final").named_parameters()))
    assert reference.update_error(final, expected) < reference.UPDATE_TOLERANCE
    assert verify(load_config(job.yaml), steps=1) and "Quantization of" in capsys.readouterr().out


def test_a_scale_that_is_unused_missing_or_misshapen_is_an_error(tmp_path):
    key = "model.layers.1.mlp.up_proj.weight"
    faults = {
        "unused": lambda tensors: tensors.update({key: tensors[key].float()}),
        "missing": lambda tensors: tensors.pop(f"{key}_scale_inv"),
        "misshapen": lambda tensors: tensors.update({f"{key}_scale_inv": torch.ones(2, 2)}),
        "another": lambda tensors: tensors.update({f"{key}_scale": torch.ones(1)}),
    }
    for name, fault in faults.items():
        folder = job_of(tmp_path / name, "llama").model
        store_in_fp8(folder, [32, 32])
        rewrite(folder, fault)
        with pytest.raises(UserError, match=key):
            loaded(folder)


def test_mxfp4_equals_transformers_and_loads_a_layer_at_a_time(tmp_path, monkeypatch):
    job, generator = job_of(tmp_path, "gpt_oss"), torch.Generator().manual_seed(0)

    def to_mxfp4(tensors):
        for key in [key for key in tensors if key.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(key).shape
            shape = experts, outputs, inputs // 32
            tensors[f"{key}_blocks"] = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
            tensors[f"{key}_scales"] = torch.randint(119, 124, shape, generator=generator, dtype=torch.uint8)

    rewrite(job.model, to_mxfp4, quant_method="mxfp4", modules_to_not_convert=["lm_head", "model.layers.*.self_attn"])
    stock = AutoModelForCausalLM.from_pretrained(job.model, quantization_config=Mxfp4Config(dequantize=True)).float()
    torch.testing.assert_close(loaded(job.model), stock.state_dict(), rtol=0, atol=0)

    job.run(f"{LORA} {NF4}")
    assert main(["export", str(job.output), "-o", str(tmp_path / "merged"), "--merge"]) == 0
    assert reference.load(tmp_path / "merged")(TOKENS).logits.isfinite().all()
    assert verify(load_config(job.yaml, f"{LORA} {NF4}".split()), steps=1)

    read, dequantize = [], StoredQuantization._weight
    monkeypatch.setattr(StoredQuantization, "_weight", lambda *arguments: read.append(1) or dequantize(*arguments))
    stream = weights.initial_weights(ModelSource.open(load_config(job.yaml).model), 0)
    assert {len(read) for name, _ in stream if "layers.0." in name} == {2} and len(read) == 4


@pytest.mark.parametrize(("model", "double"), [("llama_9_heads", True), ("gpt2", False)])
def test_a_4_bit_checkpoint_trains_as_it_is(tmp_path, model, double, caplog, capsys):
    job = job_of(tmp_path, model)
    stock = stock_4bit(job.model, double)
    stock.save_pretrained(tmp_path / "4bit")
    keys = f"model.pretrained_model_name_or_path={tmp_path}/4bit"
    for rest in (LORA, ""):
        trainer = job.trainer(f"{keys} {rest}")
        assert bool(trainer.engine.sharder.packings) == bool(rest)
        assert record(trainer).losses[0] == pytest.approx(reference.mean_loss(stock, job.batches[0]).item(), rel=1e-6)
    assert verify(load_config(job.yaml, f"{keys} {LORA}".split()), steps=1)
    assert ("Quantization of" in capsys.readouterr().out) != ("goes unchecked" in caplog.text) == (model == "gpt2")
    assert "also quantizes" not in caplog.text


def test_quantizing_what_a_4_bit_checkpoint_has_not_is_a_warning(tmp_path, caplog):
    job = job_of(tmp_path, "mixtral")
    stock_4bit(job.model).save_pretrained(tmp_path / "4bit")
    for rest in ("", NF4):
        job.trainer(f"model.pretrained_model_name_or_path={tmp_path}/4bit {LORA} {rest}")
        assert ("also quantizes" in caplog.text) == bool(rest)


@pytest.mark.parametrize("settings", [{"quant_method": "awq"}, {"quant_method": "bitsandbytes", "load_in_8bit": True}])
def test_other_formats_are_refused_by_name(job, settings):
    rewrite(job.model, lambda _: None, **settings)
    assert f"is quantized with {settings['quant_method']}" in job.refusals([""])[0]
