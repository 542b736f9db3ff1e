"""Automodel's `model` and `teacher_model` sections."""

import re

from meshtune.components.config.switching.automodel.rewrite import Rewrite

_NAME = "pretrained_model_name_or_path"
_MTP_LAYERS = "num_nextn_predict_layers"
_KERNELS = ("attn_implementation", "_attn_implementation", "use_liger_kernel", "use_sdpa_patching", "sdpa_method")
_LOADING = ("force_hf", "cache_dir", "low_cpu_mem_usage", "device_map", "output_hidden_states", "use_cache")
_CONFIG_EXTRAS = ("name_or_path", "architectures", "attn_implementation_new", "output_hidden_states")
_BACKEND = (
    *("_target_", "attn", "linear", "rms_norm", "rope_fusion", "experts", "dispatcher", "rope"),
    *("dispatcher_num_sms", "dispatcher_share_token_dispatcher", "dispatcher_async_dispatch", "mok"),
    *("compile_attn", "cuda_graph"),
    *("enable_deepep", "enable_hf_state_dict_adapter", "enable_fsdp_optimizations"),
)
# `from_pretrained` hands the arguments that it does not know to the model's config. These can only be meant for it.
_MODEL_SETTING = re.compile(
    r"num_\w+|\w+_(size|dropout|pdrop)|(rope|router)_(?!bias_rate)\w+|output_router_logits|max_position\w+"
)
_PRECISIONS = {"bf16": "bf16", "bfloat16": "bf16", "fp32": "fp32", "float32": "fp32", "float": "fp32", "auto": "auto"}


def translate_model(root: Rewrite) -> None:
    if "model" not in root:
        return
    model = root.section("model")
    target = model.take_target()
    if target and not re.search(r"For(CausalLM|ImageTextToText)\.from_(pretrained|config)$", target):
        model.refuse(
            "_target_", f"meshtune trains transformers' causal and image-text-to-text models, and has no {target}"
        )

    load_weights = model.take("load_base_model", root.section("checkpoint").take("load_base_model"))
    # A model that is built from its config gets the weights of that name only if it starts on the meta device.
    load_weights = model.get("is_meta_device", False) if load_weights is None else load_weights
    if any(isinstance(keys, dict) and keys.get(_MTP_LAYERS) == 0 for keys in (model.values, model.get("config"))):
        model.skip("mtp_loss_scaling_factor")
    if isinstance(model.get("config"), dict):
        _translate_config(model, load_weights)

    for key in ("torch_dtype", "dtype"):
        translate_dtype(model, key, root)
    _translate_backend(model, root)
    model.forbid(_MTP_LAYERS, "multi-token prediction", harmless=[0])
    model.forbid("mtp_loss_scaling_factor", "multi-token prediction", harmless=[0])
    model.skip("is_meta_device", "mtp_use_repeated_layer")
    for key in [key for key in model.values if _MODEL_SETTING.fullmatch(str(key))]:
        model.move(key, key, into=model.section("overrides"))
    model.drop_nulls()


def translate_teacher(root: Rewrite) -> None:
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
        if key in teacher and precision_of(teacher.take(key)) not in (precision, "auto"):
            teacher.differs(key, "the teacher computes in the run's precision, as the student does")
    _translate_backend(teacher, root)
    teacher.refuse_the_rest()

    root.move("kd_ratio", "kd_ratio", into=method)
    method.default("kd_ratio", 0.5)
    if (target := loss.take_target()) and not target.endswith(".KDLoss"):
        loss.refuse("_target_", f"meshtune has the divergences of method.divergence, and no {target}")
    loss.move("temperature", "temperature", into=method)
    loss.forbid("ignore_index", "other ignored label than -100", harmless=[-100])
    loss.skip("fp32_upcast", "chunk_size")
    loss.refuse_the_rest()
    root.waive("separate_meshes", "the teacher shares the student's ranks, so start only as many as `distributed` has")
    root.skip("teacher_distributed", "offload_teacher_model")


def _translate_backend(model: Rewrite, root: Rewrite) -> None:
    backend = model.take_section("backend")
    backend.forbid("fake_balanced_gate", "faked routing")
    backend.waive("gate_precision", "a router has the precision that transformers gives it, and may round otherwise")
    if backend.get("experts") == "torch_mm_mxfp8":
        backend.take("experts")
        backend.differs("experts", "they compute in the run's precision, and not in MXFP8")
    if model.path != "model":
        backend.forbid("te_fp8", "FP8 for a teacher", harmless=())
    elif backend.take("te_fp8") is not None and not (root.is_overridden("fp8") and "fp8" not in root):
        root.section("fp8").put("enabled", True, backend.name("te_fp8"))
        backend.differs(
            "te_fp8", "torchao's scaling of each row runs instead of this recipe, and only in linear layers"
        )
    backend.skip(*_BACKEND)
    backend.refuse_the_rest()
    model.skip(*_KERNELS, *_LOADING, *_linear_attention_kernels(model))


def precision_of(dtype: object) -> str | None:
    return _PRECISIONS.get(str(dtype).removeprefix("torch.").lower())


def translate_dtype(keys: Rewrite, key: str, root: Rewrite) -> None:
    if key not in keys:
        return
    if precision := precision_of(dtype := keys.take(key)):
        root.put("precision", precision, keys.name(key))
    elif "precision" not in root:
        keys.refuse(key, f"meshtune computes in bf16 or fp32, and not in {dtype}. Set precision=bf16")


def _linear_attention_kernels(keys: Rewrite) -> list[str]:
    return [key for key in keys.values if str(key).startswith("kda_")]


def _translate_config(model: Rewrite, load_weights: bool) -> None:
    """`model.config` names a model and changes its settings, or is a config class with all of its settings."""
    config = model.take_section("config")
    target, name = config.take_target(), config.take(_NAME)
    config.move("trust_remote_code", "trust_remote_code", into=model)
    config.forbid(_MTP_LAYERS, "multi-token prediction", harmless=[0])
    config.skip(*_KERNELS, *_CONFIG_EXTRAS, *_linear_attention_kernels(config))
    is_whole = name is None and bool(target or "model_type" in config)
    is_overridden = any(key.startswith("model.config") for key in model.account.overridden)
    if is_whole and is_overridden and not model.is_overridden(_NAME) and model.take(_NAME):
        model.account.give_way(model.name(_NAME), "model.config")
    if is_whole and _NAME in model:
        model.account.give_way("model.config", model.name(_NAME))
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
