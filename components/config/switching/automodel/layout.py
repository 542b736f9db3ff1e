"""Automodel's `distributed` section in both its dialects, and the sections that go with it."""

import re

from meshtune.components.config.switching.automodel.model import translate_dtype
from meshtune.components.config.switching.automodel.rewrite import Rewrite

_STRATEGIES = {"fsdp2": "fsdp2", "megatronfsdp": "megatron_fsdp", "nvfsdp": "megatron_fsdp", "ddp": "ddp"}
_SCHEDULES = ("1f1b", "gpipe", "interleaved1f1b")
_SHARDER_TUNING = (
    *("backend", "world_size", "multimodal", "offload_policy", "autocast_dtype", "patch_is_packed_sequence"),
    *("activation_checkpointing_scope", "defer_fsdp_grad_sync", "reshard_after_forward"),
    *("enable_async_tensor_parallel", "enable_fsdp2_prefetch"),
    *("fsdp2_backward_prefetch_depth", "fsdp2_forward_prefetch_depth"),
    *("megatron_fsdp_unit_modules", "init_fsdp_with_meta_device", "grad_reduce_in_fp32", "preserve_fp32_weights"),
    *("overlap_grad_reduce", "overlap_param_gather", "check_for_nan_in_grad", "report_nan_in_param_grad"),
    *("average_in_collective", "disable_bucketing", "calculate_per_token_loss", "keep_fp8_transpose_cache"),
    *("nccl_ub", "fsdp_double_buffer"),
    *("broadcast_buffers", "find_unused_parameters", "static_graph", "bucket_cap_mb", "gradient_as_bucket_view"),
)
_PIPELINE_TUNING = (
    *("_target_", "pp_batch_size", "pp_seq_len", "pp_schedule_csv", "dtype", "layers_per_stage"),
    *("round_virtual_stages_to_pp_multiple", "module_fqns_per_model_part"),
    *("patch_inner_model", "patch_causal_lm_model", "patch_stage_backward_maybe_with_nosync"),
)


def translate_layout(root: Rewrite) -> None:
    distributed = root.section("distributed")
    if isinstance(strategy := distributed.get("strategy"), str):
        distributed.values["strategy"] = _STRATEGIES.get(_letters(strategy), strategy)
    separate = root.take_section("distributed_config")
    for keys in (distributed, separate):
        _translate_strategy(keys, distributed)
    for key in list(separate.values):
        separate.move(key, key, into=distributed)

    for keys in (distributed.take_section("moe"), root.take_section("parallelizer")):
        _translate_experts(keys, distributed)
    if distributed.get("activation_checkpointing") in ("full", "selective"):
        distributed.values["activation_checkpointing"] = True
        distributed.account.changes.append("distributed.activation_checkpointing: true, which recomputes whole blocks")
    policy = distributed.take_section("mp_policy")
    if "param_dtype" in policy and not root.is_overridden("precision"):
        root.take("precision")  # The model's dtype is only what the weights are stored in.
    translate_dtype(policy, "param_dtype", root)
    policy.skip("_target_", "reduce_dtype", "output_dtype", "cast_forward_inputs")
    policy.refuse_the_rest()

    compilation = root.section("compile")
    distributed.move("enable_compile", "enabled", into=compilation)
    compilation.skip("mode", "fullgraph", "dynamic", "backend", "options", "dynamo_cache_size_limit")
    environment = root.section("dist_env")
    environment.skip("backend")
    distributed.skip(*_SHARDER_TUNING)
    _translate_pipeline(root, distributed)
    for keys in (distributed, compilation, environment):
        keys.drop_nulls()


def _letters(name: str) -> str:
    return re.sub(r"[-_]", "", name.lower())


def _translate_strategy(keys: Rewrite, distributed: Rewrite) -> None:
    if not (target := keys.take_target()):
        return
    name = re.sub(r"(manager|config)$", "", _letters(target.rpartition(".")[2]))
    if name in _STRATEGIES:
        distributed.put("strategy", _STRATEGIES[name], keys.name("_target_"))
    else:
        keys.refuse("_target_", f"meshtune has FSDP2, Megatron-FSDP and DDP, and no {target}")


def _translate_experts(keys: Rewrite, distributed: Rewrite) -> None:
    """`parallelizer` is the older name of `distributed.moe`."""
    if not str(keys.get("_target_", ".parallelize_model")).endswith((".parallelize_model", ".MoEParallelizerConfig")):
        keys.refuse("_target_", f"meshtune shards the model itself, and cannot use {keys.get('_target_')}")
    if keys.get("activation_checkpointing"):
        keys.move("activation_checkpointing", "activation_checkpointing", into=distributed)
    for key, part in (("lm_head_precision", "the output head computes"), ("mp_policy", "the experts compute")):
        keys.waive(key, f"{part} in the run's precision, and may round otherwise")
    keys.skip(
        "_target_", "activation_checkpointing", "reshard_after_forward", "wrap_outer_model", "ignore_router_for_ac"
    )
    keys.refuse_the_rest()


def _translate_pipeline(root: Rewrite, distributed: Rewrite) -> None:
    pipeline, older = distributed.section("pipeline"), root.take_section("autopipeline")
    older.move("pp_schedule", "pp_schedule", into=pipeline)
    is_on = distributed.get("pp_size", 1) != 1
    for keys in (pipeline, older):
        keys.forbid("scale_grads_in_schedule", "second scaling of the gradients")
        size = keys.get("pp_microbatch_size")
        if is_on and size not in (None, root.section("step_scheduler").get("local_batch_size", 1)):
            keys.take("pp_microbatch_size")
            keys.differs(
                "pp_microbatch_size",
                "micro-batches follow step_scheduler.local_batch_size, and the result is the same. "
                f"For Automodel's memory use, set that to {size}",
            )
        keys.skip("pp_microbatch_size", *_PIPELINE_TUNING)
    older.refuse_the_rest()
    if "pp_schedule" in pipeline:
        given = _letters(str(pipeline.get("pp_schedule")))
        if re.search(r"zerobubble|loopedbfs|dualpipe", given):
            pipeline.differs("pp_schedule", f"interleaved1f1b runs instead of {given}, with the same result")
            given = "interleaved1f1b"
        if given in _SCHEDULES:
            pipeline.values["pp_schedule"] = given
    pipeline.drop_nulls()
