"""Automodel's `quantization`, `fp8` and `qat` sections, and a model's `quantization_config`."""

from meshtune.components.config.switching.automodel.model import precision_of
from meshtune.components.config.switching.automodel.rewrite import Rewrite

_DOUBLE = "bnb_4bit_use_double_quant"
_STORED_FORMATS = ("Mxfp4Config", "FineGrainedFP8Config", "mxfp4", "fp8")
_QUANTIZERS = {
    "Int8DynActInt4WeightQATQuantizer": "int8_dynact_int4weight",
    "Int4WeightOnlyQATQuantizer": "int4_weight_only",
}


def translate_quantization(root: Rewrite, model: Rewrite, teacher: Rewrite) -> None:
    """`model` and `teacher` are the `quantization_config` of each. The precision has to be settled."""
    if "quantization" in root:
        section = root.section("quantization")
        section.drop_nulls()
        if (
            section.get("load_in_4bit") is False
            and not section.get("load_in_8bit")
            and "reference_in_4bit" not in section
        ):
            root.skip("quantization")
        else:
            _check_bitsandbytes(section, root, quant_type="nf4", dtype="bfloat16")
    for keys, ours in ((model, "load_in_4bit"), (teacher, "reference_in_4bit")):
        if keys.values and not (root.is_overridden("quantization") and "quantization" not in root):
            _translate_config(keys, ours, root)
    if "quantization" in root:
        root.section("quantization").default("experts", False)


def _check_bitsandbytes(keys: Rewrite, root: Rewrite, quant_type: str, dtype: str) -> None:
    keys.forbid("load_in_8bit", "8-bit weights")
    if keys.take("bnb_4bit_quant_type", quant_type) != "nf4":
        keys.refuse("bnb_4bit_quant_type", f"meshtune has no fp4. Set {keys.name('bnb_4bit_quant_type')}=nf4")
    elif keys.path == "quantization":
        keys.values["bnb_4bit_quant_type"] = "nf4"
    dtype, precision = keys.get("bnb_4bit_compute_dtype", dtype), root.get("precision", "auto")
    if precision_of(dtype) != ("bf16" if precision == "auto" else precision):
        keys.take("bnb_4bit_compute_dtype")
        keys.differs("bnb_4bit_compute_dtype", f"4-bit layers compute in the run's precision, and not in {dtype}")
    keys.skip("bnb_4bit_compute_dtype", "bnb_4bit_quant_storage")


def _translate_config(keys: Rewrite, ours: str, root: Rewrite) -> None:
    """This is one of transformers' classes, whose defaults are not those of Automodel's section."""
    kind = keys.take_target().rpartition(".")[2] or keys.take("quant_method", "bitsandbytes")
    if kind in _STORED_FORMATS:
        if not keys.take("dequantize"):
            keys.differs("dequantize", "the weights are dequantized as they load, and none is quantized")
        keys.account.skipped.append(keys.path)
    elif kind not in ("BitsAndBytesConfig", "bitsandbytes"):
        root.refuse(keys.path, f"meshtune has NF4, and no {kind}. Set {keys.path}=null")
    elif not keys.take("load_in_4bit"):
        keys.forbid("load_in_8bit", "8-bit weights")
        keys.account.skipped.append(keys.path)
    else:
        _check_bitsandbytes(keys, root, quant_type="fp4", dtype="float32")
        is_first, section = "quantization" not in root, root.section("quantization")
        section.put(ours, True, keys.name("load_in_4bit"))
        if is_first:
            section.values.setdefault("load_in_4bit", False)
        for key, usual, our_usual in ((_DOUBLE, False, True), ("llm_int8_skip_modules", [], [])):
            if (value := keys.take(key, usual)) != section.get(key, our_usual):
                if is_first:
                    section.put(key, value, keys.name(key))
                else:
                    keys.differs(key, f"there is one setting for all models, and {section.name(key)} holds")
        keys.skip("quant_method", "llm_int8_threshold", "llm_int8_has_fp16_weight", "llm_int8_enable_fp32_cpu_offload")
        keys.refuse_the_rest()


def translate_fp8(root: Rewrite) -> None:
    if not _is_on(root, "fp8"):
        return
    fp8 = root.section("fp8")
    fp8.default("recipe_name", "tensorwise")
    fp8.skip("_target_", "enable_fsdp_float8_all_gather", "precompute_float8_dynamic_scale_for_fsdp")
    fp8.skip("force_recompute_fp8_weight_in_bwd")
    filters = fp8.get("filter_fqns", [])
    if isinstance(filters, list) and not any(str(part) in "lm_head" for part in filters):
        fp8.differs("filter_fqns", "the output head is left out too")


def translate_qat(root: Rewrite) -> None:
    if not _is_on(root, "qat"):
        return
    qat = root.section("qat")
    for name in ("qat_config", "quantizer"):
        keys = qat.take_section(name)
        target = keys.take_target().rpartition(".")[2]
        if target in _QUANTIZERS:
            qat.put("quantizer_type", _QUANTIZERS[target], keys.name("_target_"))
        elif target not in ("", "QATConfig"):
            keys.refuse("_target_", f"meshtune has {' and '.join(_QUANTIZERS)}, and no {target}")
        keys.move("quantizer_type", "quantizer_type", into=qat)
        keys.move("groupsize", "groupsize", into=qat)
        keys.forbid("padding_allowed", "padding of a row to whole groups")
        for key in ("precision", "scales_precision"):
            keys.waive(key, "it is not read, so the scales may be rounded otherwise")
        keys.skip("inner_k_tiles")
        keys.refuse_the_rest()
    root.differs("qat", "the output head stays exact, where Automodel rounds it too")


def _is_on(root: Rewrite, name: str) -> bool:
    if name in root and root.section(name).get("enabled", False) is False:
        root.skip(name)
    elif name in root:
        root.section(name).drop_nulls()
    return name in root
