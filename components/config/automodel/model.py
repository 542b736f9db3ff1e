"""Automodel's `model`, `teacher_model` and `peft` sections."""

import re

from meshtune.components.config.automodel.keys import Keys

_NAME = "pretrained_model_name_or_path"
_KERNELS = ("attn_implementation", "_attn_implementation", "use_liger_kernel", "use_sdpa_patching", "sdpa_method")
_LOADING = ("force_hf", "cache_dir", "low_cpu_mem_usage", "device_map", "output_hidden_states", "use_cache")
_CONFIG_EXTRAS = ("name_or_path", "architectures", "attn_implementation_new", "output_hidden_states")
_BACKEND = (
    *("_target_", "attn", "linear", "rms_norm", "rope_fusion", "experts", "dispatcher", "gate_precision"),
    *("enable_deepep", "enable_hf_state_dict_adapter", "enable_fsdp_optimizations"),
)
# `from_pretrained` hands the arguments that it does not know to the model's config. These can only be meant for it.
_MODEL_SETTING = re.compile(r"num_\w+|\w+_(size|dropout|pdrop)|(rope|router)_\w+|output_router_logits|max_position\w+")
_PRECISIONS = {"bf16": "bf16", "bfloat16": "bf16", "fp32": "fp32", "float32": "fp32", "float": "fp32", "auto": "auto"}


def translate_model(root: Keys) -> None:
    if "model" not in root:
        return
    model = root.section("model")
    target = model.take_target()
    if target and not re.search(r"ForCausalLM\.from_(pretrained|config)$", target):
        model.refuse("_target_", f"meshtune trains causal language models from transformers, and has no {target}")

    load_weights = model.take("load_base_model", root.section("checkpoint").take("load_base_model"))
    # A model that is built from its config gets the weights of that name only if it starts on the meta device.
    load_weights = model.get("is_meta_device", False) if load_weights is None else load_weights
    if isinstance(model.get("config"), dict):
        _translate_config(model, load_weights)

    for key in ("torch_dtype", "dtype"):
        translate_dtype(model, key, root)
    _translate_backend(model)
    model.lack("num_nextn_predict_layers", "multi-token prediction", harmless=[0])
    model.lack("mtp_loss_scaling_factor", "multi-token prediction", harmless=[0])
    model.skip("is_meta_device", "mtp_use_repeated_layer")
    for key in [key for key in model.values if _MODEL_SETTING.fullmatch(str(key))]:
        model.move(key, key, into=model.section("overrides"))
    model.drop_nulls()


def translate_teacher(root: Keys) -> None:
    if "teacher_model" not in root:
        return
    teacher, loss, method = root.take_section("teacher_model"), root.take_section("kd_loss_fn"), root.section("method")
    method.put("name", "distill", "teacher_model")
    if (target := teacher.take_target()) and not target.endswith("ForCausalLM.from_pretrained"):
        teacher.refuse("_target_", f"meshtune's teacher is a pretrained causal language model, and not {target}")
    teacher.move(_NAME, "teacher", into=method)
    if teacher.take("trust_remote_code") and not root.section("model").get("trust_remote_code"):
        teacher.refuse("trust_remote_code", "the teacher follows model.trust_remote_code. Set that too")
    precision = root.get("precision")
    for key in ("torch_dtype", "dtype"):
        if key in teacher and _precision(teacher.take(key)) not in (precision, "auto"):
            teacher.differs(key, "the teacher computes in the run's precision, as the student does")
    _translate_backend(teacher)
    teacher.refuse_the_rest()

    root.move("kd_ratio", "kd_ratio", into=method)
    method.default("kd_ratio", 0.5)
    if (target := loss.take_target()) and not target.endswith(".KDLoss"):
        loss.refuse("_target_", f"meshtune has the divergences of method.divergence, and no {target}")
    loss.move("temperature", "temperature", into=method)
    loss.lack("ignore_index", "other ignored label than -100", harmless=[-100])
    loss.skip("fp32_upcast", "chunk_size")
    loss.refuse_the_rest()
    if root.take("separate_meshes"):
        root.differs(
            "separate_meshes", "the teacher shares the student's ranks, so start only as many as `distributed` has"
        )
    root.skip("teacher_distributed", "offload_teacher_model")


def _translate_backend(model: Keys) -> None:
    backend = model.take_section("backend")
    backend.lack("fake_balanced_gate", "faked routing")
    backend.lack("te_fp8", "FP8 training", harmless=())
    backend.skip(*_BACKEND)
    backend.refuse_the_rest()
    model.lack("quantization_config", "QLoRA (quantized base weights)", harmless=())
    model.skip(*_KERNELS, *_LOADING, *_linear_attention_kernels(model))


def _precision(dtype: object) -> str | None:
    return _PRECISIONS.get(str(dtype).removeprefix("torch.").lower())


def translate_dtype(keys: Keys, key: str, root: Keys) -> None:
    if key not in keys:
        return
    if precision := _precision(dtype := keys.take(key)):
        root.put("precision", precision, keys.name(key))
    elif "precision" not in root:
        keys.refuse(key, f"meshtune computes in bf16 or fp32, and not in {dtype}. Set precision=bf16")


def _linear_attention_kernels(keys: Keys) -> list[str]:
    return [key for key in keys.values if str(key).startswith("kda_")]


def _translate_config(model: Keys, load_weights: bool) -> None:
    """`model.config` names a model and changes its settings, or is a config class with all of its settings."""
    config = model.take_section("config")
    target, name = config.take_target(), config.take(_NAME)
    config.move("trust_remote_code", "trust_remote_code", into=model)
    config.lack("num_nextn_predict_layers", "multi-token prediction", harmless=[0])
    config.skip(*_KERNELS, *_CONFIG_EXTRAS, *_linear_attention_kernels(config))
    is_whole = name is None and bool(target or "model_type" in config)
    is_overridden = any(key.startswith("model.config") for key in model.account.overridden)
    if is_whole and is_overridden and not model.is_overridden(_NAME) and model.take(_NAME):
        model.account.changes.append(f"model.{_NAME} gives way to model.config")
    if is_whole and _NAME in model:
        model.account.changes.append(f"model.config gives way to model.{_NAME}")
    elif is_whole:
        if "model_type" not in config:
            config.put("model_type", _model_type(target), config.name("_target_"))
        model.values["config"] = config.values
    else:
        if name is not None:
            model.put(_NAME if load_weights or _NAME in model else "config", name, config.name(_NAME))
        for key in list(config.values):
            config.move(key, key, into=model.section("overrides"))


def _model_type(target: str) -> str:
    import transformers

    name = target.rpartition(".")[2]
    return getattr(getattr(transformers, name, None), "model_type", name)


def translate_peft(root: Keys) -> None:
    if "peft" not in root:
        return
    peft = root.section("peft")
    if (target := peft.take_target()) and not target.endswith(".PeftConfig"):
        peft.refuse("_target_", f"meshtune has LoRA and DoRA, and no {target}")
    peft.drop_nulls()
    peft.default("dim", 8)
    peft.skip("use_triton", "use_memory_efficient_lora", "lora_dtype")
    peft.lack("moe_rank_scaling", "separate rank for experts")
    if peft.take("dropout_position") != "pre" and peft.get("dropout"):
        peft.differs("dropout", "it acts on an adapter's input, as in peft, and not on its output")
    if peft.take("lora_A_init") == "xavier":
        peft.differs("lora_A_init", "the random factor is drawn as in peft (Kaiming)")

    _translate_modules(peft)


def _translate_modules(peft: Keys) -> None:
    """Automodel matches whole names against wildcards. We take ends of names, or a regular expression."""
    targets, excluded = _patterns(peft, "target_modules"), _patterns(peft, "exclude_modules")
    match_all = peft.take("match_all_linear") and not peft.is_overridden("target_modules")
    modules: str | list[str | None]
    if match_all or targets in (["*"], ["all-linear"]) or (excluded and not targets):
        modules, meaning = "all-linear", "every linear layer but the output head"
    elif targets and all(map(_ending, targets)):
        modules, meaning = list(map(_ending, targets)), "the ends of names"
    else:
        modules = "|".join(re.sub(r"(?<!\.)\*", ".*", pattern) for pattern in targets or ["*_proj"])
        meaning = "a regular expression"
    peft.values["target_modules"] = modules
    source = "peft.match_all_linear -> " if match_all else ""
    peft.account.changes.append(f"{source}peft.target_modules: {modules} ({meaning})")
    if not all(map(_ending, excluded)):
        peft.refuse(
            "exclude_modules", "meshtune excludes by the end of a name, as in *.out_proj. Or use target_modules"
        )
    elif excluded:
        peft.values["exclude_modules"] = list(map(_ending, excluded))


def _patterns(peft: Keys, key: str) -> list[str]:
    patterns = peft.take(key, [])
    if isinstance(patterns, list):
        return list(map(str, patterns))
    return str(patterns).split(",") if re.fullmatch(r"[\w,]+", str(patterns)) else [str(patterns)]


def _ending(pattern: str) -> str | None:
    """The end of a name that a wildcard pattern asks for, if that is all it does."""
    match = re.fullmatch(r"(?:\*\.)?(\w[\w.]*)", pattern)
    return match[1] if match else None
