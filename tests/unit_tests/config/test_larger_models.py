"""Other tools' keys for experts, 4-bit weights, FP8 and QAT."""

import json
import logging

import pytest
import yaml

from meshtune import UserError
from meshtune.components.config.dataset import DatasetConfig
from meshtune.components.config.loader import to_yaml
from meshtune.components.data.reading.sources import find_source
from tests.tiny_models import write_rows
from tests.unit_tests.config.test_automodel import MINIMAL as AUTOMODEL
from tests.unit_tests.config.test_switching import AXOLOTL, BATCH, FACTORY, FACTORY_V1, LORA, TRL, value_at

NAME = "model.pretrained_model_name_or_path"
DOUBLE = "quantization.bnb_4bit_use_double_quant"
EXPERTS = "peft.target_parameters: [experts.gate_up_proj, experts.down_proj]"
QLORA = AXOLOTL + LORA.replace(": lora", ": qlora") + "load_in_4bit: true\n"
NF4 = "quantization_config={load_in_4bit: true, bnb_4bit_quant_type: nf4}"


def named(name):
    return AUTOMODEL.replace("a/b", name)


def warnings_of(caplog):
    return "\n".join(record.message for record in caplog.records if record.levelno == logging.WARNING)


@pytest.mark.parametrize(
    "text, overrides, expected",
    [
        (
            AUTOMODEL + "distributed: {ep_size: 8, moe: {wrap_outer_model: false}}\n"
            "parallelizer: {_target_: a.parallelize_model, activation_checkpointing: true}",
            [],
            "distributed.ep_size: 8, distributed.activation_checkpointing: true",
        ),
        (
            AUTOMODEL + "peft: {}\nquantization: {load_in_4bit: true, bnb_4bit_quant_storage: bfloat16}",
            [],
            f"quantization.load_in_4bit: true, {DOUBLE}: true, quantization.experts: false",
        ),
        (AUTOMODEL + "quantization: {load_in_4bit: false, load_in_8bit: false}", [], "quantization: null"),
        (AUTOMODEL + "peft: {}", [f"model.{NF4}"], f"quantization.load_in_4bit: true, {DOUBLE}: false"),
        (AUTOMODEL, [f"model.{NF4}", "quantization=null"], "quantization: null"),
        (AUTOMODEL, ["model.quantization_config={_target_: a.Mxfp4Config, dequantize: true}"], "quantization: null"),
        (
            AUTOMODEL + "teacher_model: {pretrained_model_name_or_path: c/d}",
            [f"teacher_model.{NF4}"],
            "quantization.load_in_4bit: false, quantization.reference_in_4bit: true",
        ),
        (
            AUTOMODEL + "fp8: {enabled: true, filter_fqns: [lm_head], enable_fsdp_float8_all_gather: true}",
            [],
            "fp8.enabled: true, fp8.recipe_name: tensorwise, fp8.filter_fqns: [lm_head]",
        ),
        (AUTOMODEL + "fp8: {recipe_name: rowwise}", [], "fp8.enabled: false"),
        (AUTOMODEL, ["model.backend.te_fp8.recipe=mxfp8"], "fp8.enabled: true"),
        (AUTOMODEL, ["model.backend.te_fp8.recipe=mxfp8", "fp8.enabled=false"], "fp8.enabled: false"),
        (
            AUTOMODEL + "qat: {enabled: true, qat_config: {quantizer_type: int4_weight_only, groupsize: 32}}",
            [],
            "qat.enabled: true, qat.quantizer_type: int4_weight_only, qat.groupsize: 32",
        ),
        (named("x/Moonlight-16B-A3B"), [], "model.router_bias_rate: 0.001"),
        (named("x/GLM-5"), ["model.router_bias_rate=0.5"], "model.router_bias_rate: 0.5, model.overrides: {}"),
        (named("x/DeepSeek-V3"), ["model.force_hf=true"], "model.router_bias_rate: 0"),
        (named("x/DeepSeek-V3") + "peft: {}", [], "model.router_bias_rate: 0"),
        (named("x/DeepSeek-R1-Distill-Llama-8B"), [], "model.router_bias_rate: 0"),
        (named("x/GLM-4.7"), [], "model.router_bias_rate: 0"),
        (AUTOMODEL, ["model.num_nextn_predict_layers=0", "model.mtp_loss_scaling_factor=0.1"], "model.overrides: {}"),
        (
            named("x/Qwen3-30B-A3B") + "peft: {target_modules: ['*'], moe_rank_scaling: true}",
            [],
            f"{EXPERTS}, peft.target_modules: all-linear, peft.moe_rank_scaling: true",
        ),
        (named("x/Qwen3-30B-A3B") + "peft: {match_all_linear: true}", [], "peft.target_parameters: []"),
        (AUTOMODEL + "peft: {target_modules: ['*']}", [], "peft.target_parameters: []"),
        (AUTOMODEL + "peft: {target_modules: ['*.mlp.experts']}", [], f"{EXPERTS}, peft.target_modules: []"),
        (
            named("x/Nemotron-3-Nano-30B-A3B") + "peft: {target_modules: ['*.q_proj', '*experts']}",
            [],
            "peft.target_parameters: [experts.up_proj, experts.down_proj], peft.target_modules: [q_proj]",
        ),
        (named("x/DeepSeek-V4") + "peft: {target_modules: ['*.wq_a']}", [], "peft.target_modules: [q_a_proj]"),
        (AUTOMODEL + "peft: {exclude_modules: ['*vision_tower*', '*.o_proj']}", [], "peft.exclude_modules: [o_proj]"),
        (
            AUTOMODEL,
            ["dataset.split=train[:5]", "dataset.shuffle_seed=3"],
            "dataset.split: 'train[:5]', dataset.shuffle_seed: 3, dataset.limit: null",
        ),
        (AUTOMODEL, ["dataset.shuffle_seed=3"], "dataset.shuffle_seed: null"),
        (
            TRL
            + "use_peft: true\nload_in_4bit: true\nlora_target_parameters: [experts.gate_up_proj, experts.down_proj]",
            [],
            f"{DOUBLE}: false, quantization.experts: false, {EXPERTS}, peft.target_modules: null",
        ),
        (QLORA, [], f"quantization.load_in_4bit: true, {DOUBLE}: true, quantization.experts: false"),
        (QLORA, ["quantization=null"], "quantization: null"),
        (QLORA, ["adapter=lora"], "quantization: null"),
        (QLORA, ["base_model=x/Falcon-H1-1B"], "quantization.llm_int8_skip_modules: [out_proj]"),
        (
            QLORA + "quantize_moe_experts: true\nbnb_config_kwargs: {bnb_4bit_use_double_quant: false}",
            ["lora_target_parameters=[experts.gate_up_proj,experts.down_proj]"],
            f"{DOUBLE}: false, quantization.experts: true, {EXPERTS}, peft.target_modules: []",
        ),
        (AXOLOTL + "expert_parallel_size: 2\ndp_shard_size: 3", [], f"distributed.ep_size: 2, {BATCH}: 12"),
        (AXOLOTL + "fp8: true", [], "fp8.enabled: true, fp8.recipe_name: tensorwise"),
        (AXOLOTL + "fp8: true", ["fp8=false"], "fp8.enabled: false"),
        (
            AXOLOTL + "qat: {weight_dtype: int4, activation_dtype: int8, fake_quant_after_n_steps: 9}",
            [],
            "qat.quantizer_type: int8_dynact_int4weight, qat.groupsize: 32, qat.fake_quant_after_n_steps: 9",
        ),
        (FACTORY + "quantization_bit: 4", [], f"{DOUBLE}: true, quantization.experts: false"),
        (
            FACTORY + "stage: dpo\nref_model: e/f\nref_model_quantization_bit: 4\ndouble_quantization: false",
            [],
            f"quantization.load_in_4bit: false, quantization.reference_in_4bit: true, {DOUBLE}: false",
        ),
        (
            FACTORY + "fp8: true\nexpert_model_parallel_size: 2\nnum_processes: 4",
            [],
            f"fp8.recipe_name: rowwise, distributed.ep_size: 2, {BATCH}: 32",
        ),
        (
            FACTORY_V1 + "peft_config: {name: lora}\nquant_config: {name: bnb}\ndist_config: {ep_size: 2}",
            [],
            f"{DOUBLE}: true, distributed.ep_size: 2",
        ),
        (FACTORY_V1 + "quant_config: {name: auto}", [], "quantization: null"),
    ],
)
def test_keys_are_carried_over_with_the_tools_defaults(load, text, overrides, expected):
    config, expected = load(text, *overrides), yaml.safe_load(f"{{{expected}}}")
    assert {key: value_at(config, key) for key in expected} == expected
    assert load(to_yaml(config)) == config


@pytest.mark.parametrize(
    "text, override, warning",
    [
        (AUTOMODEL, "distributed.moe.lm_head_precision=float32", "lm_head_precision"),
        (AUTOMODEL, "model.backend.gate_precision=float32", "gate_precision"),
        (AUTOMODEL, "model.backend.experts=torch_mm_mxfp8", "not in MXFP8"),
        (AUTOMODEL, "model.backend.te_fp8.recipe=block", "te_fp8"),
        (AUTOMODEL, "fp8.enabled=true", "the output head"),
        (AUTOMODEL, "distributed.ep_size=2", "the family of b is not known"),
        (AUTOMODEL, "peft.target_modules=*", "if the model has experts"),
        (AUTOMODEL + "peft: {}", "quantization.bnb_4bit_compute_dtype=float16", "not in float16"),
        (AUTOMODEL + "peft: {}", f"{NAME}=x/DeepSeek-V3", "the routing biases stay"),
        (AUTOMODEL + "peft: {}", f"{NAME}=x/Qwen3-30B-A3B", "to mean the fused experts"),
        (AUTOMODEL, f"{NAME}=x/gpt-oss-20b", "balance loss"),
        (AUTOMODEL, f"{NAME}=x/DeepSeek-V4-Flash", "the next token alone"),
        (QLORA, "adapter=lora", "unless the adapter is qlora"),
        (QLORA + "lora_target_linear: true", "base_model=x/Mixtral-8x7B", "routers and fused experts"),
        (AXOLOTL, "expert_parallel_token_capacity=9", "every token"),
        (AXOLOTL, "model_quantization_config=Mxfp4Config", "dequantized"),
        (FACTORY, "model_name_or_path=x/Qwen3-30B-A3B", "routers and fused experts"),
    ],
)
def test_what_differs_gets_a_warning(load, caplog, text, override, warning):
    load(text)
    assert warning not in warnings_of(caplog)
    load(text, override)
    assert warning in warnings_of(caplog)


@pytest.mark.parametrize(
    "text, named",
    [
        (TRL + "use_peft: true\nload_in_4bit: true\nbnb_4bit_quant_type: fp4", "bnb_4bit_quant_type: .* no fp4"),
        (QLORA + "bnb_config_kwargs: {bnb_4bit_quant_type: fp4}", "bnb_4bit_quant_type: .* no fp4"),
        (QLORA + "peft: {loftq_config: {loftq_bits: 4}}", "no LoftQ"),
        (AXOLOTL + "gptq: true", "gptq: "),
        (AXOLOTL + "qat: {weight_dtype: int4, quantize_embedding: true}", "qat.quantize_embedding"),
        (FACTORY + "quantization_bit: 8", "no 8-bit"),
        (FACTORY + "quantization_bit: 4\nquantization_type: fp4", "quantization_type: .* no fp4"),
    ],
)
def test_other_formats_are_refused_by_name(load, text, named):
    with pytest.raises(UserError, match=named):
        load(text)


@pytest.mark.parametrize("model_type, rate", [("deepseek_v3", 0.001), ("llama", 0)])
def test_a_folders_config_counts_and_not_its_name(load, tmp_path, model_type, rate):
    (folder := tmp_path / ("mine" if rate else "DeepSeek-V3")).mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert load(named(str(folder))).model.router_bias_rate == rate


def test_a_slice_after_a_shuffle_has_the_rows_that_datasets_gives(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = [{"text": f"Row {number}"} for number in range(20)]
    write_rows(tmp_path / "rows.jsonl", rows)
    (tmp_path / "README.md").write_text("---\nconfigs:\n- config_name: default\n  data_files: rows.jsonl\n---\n")
    shuffled = list(datasets.Dataset.from_list(rows).shuffle(seed=3))
    for split, expected in (("train[:5]", shuffled[:5]), ("train[5:8]", shuffled[5:8]), ("train[18:]", shuffled[18:])):
        config = DatasetConfig(path=str(tmp_path), split=split, shuffle_seed=3)
        assert list(find_source(config, "dataset").dataset) == expected
    with pytest.raises(ValueError, match="needs a slice"):
        DatasetConfig(path="a/b", shuffle_seed=3)
