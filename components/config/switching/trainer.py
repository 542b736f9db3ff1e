"""What the three tools share, because each runs on transformers' `Trainer`: its arguments, and how it reads them."""

import re
from collections.abc import Collection, Iterable

from meshtune.components.config.switching.account import times
from meshtune.components.config.switching.rules import Differs, Into, Lacks, Rule, To, Unused, same
from meshtune.components.config.switching.translation import Translation

BATCH = "step_scheduler.global_batch_size"
ALPACA_DIFFERS = (
    "Alpaca's opening sentence is left out, and an input follows its instruction after a blank line, with no heading"
)
_EXACT_ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_apex_fused", "adamw_32bit", "paged_adamw_32bit")
_ROUNDED_ADAMW = ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit", "adamw_torch_4bit")
_OPTIMIZERS = {
    **dict.fromkeys((*_EXACT_ADAMW, *_ROUNDED_ADAMW), "torch.optim.AdamW"),
    "sgd": "torch.optim.SGD",
    "muon": "torch.optim.Muon",
}
_SCHEDULES = {
    **same("linear", "cosine", "constant"),
    "constant_with_warmup": "constant",
    "cosine_with_min_lr": "cosine",
}
_USUAL_ROLES = {
    **same("system", "user", "assistant", "tool"),
    **dict.fromkeys(("gpt", "model"), "assistant"),
    "human": "user",
    "observation": "tool",
}
_NOT_DECAYED = r"(?i)bias|norm|\.ln_"

COMMON: dict[str, Rule] = {
    "output_dir": To("output_dir"),
    "seed": To("seed"),
    "trust_remote_code": To("model.trust_remote_code"),
    "num_processes": Into(BATCH),
    "resume_from_checkpoint": Lacks("reader for this tool's checkpoints. It resumes its own from output_dir"),
    "save_total_limit": To("checkpoint.keep_last"),
    "max_steps": Into("step_scheduler.max_steps"),
    "max_grad_norm": Into("clip_grad_norm.max_norm", 1.0),
    "save_steps": Into("step_scheduler.ckpt_every_steps"),
    "logging_steps logging_* full_determinism": Unused(),
}
ARGUMENTS: dict[str, Rule] = COMMON | {
    "gradient_accumulation_steps": Into(BATCH, 1),
    "auto_find_batch_size": Lacks("search for a smaller batch", (False,)),
    "weight_decay": Into("optimizer.weight_decay", 0),
    "adam_beta1": Into("optimizer.betas", 0.9),
    "adam_beta2": Into("optimizer.betas", 0.999),
    "adam_epsilon": Into("optimizer.eps"),
    "optim_args optim_target_modules": Lacks("arguments for transformers' other optimizers"),
    "warmup_steps": Into("lr_scheduler.lr_warmup_steps"),
    "warmup_ratio": Into("lr_scheduler.lr_warmup_ratio"),
    "lr_scheduler_kwargs.min_lr lr_scheduler_kwargs.min_lr_rate": Into("lr_scheduler.min_lr"),
    "bf16 fp16": Into("precision"),
    "gradient_checkpointing": To("distributed.activation_checkpointing"),
    "torch_compile": To("compile.enabled", choices={True: True, False: False, "auto": False}),
    "save_strategy": Into("step_scheduler.ckpt_every_steps"),
    "eval_strategy evaluation_strategy eval_steps": Into("step_scheduler.val_every_steps"),
    "load_best_model_at_end": Into("checkpoint.keep_best"),
    "metric_for_best_model": Lacks("metric of that name", (None, "loss", "eval_loss")),
    "greater_is_better": Lacks("best step by the highest loss"),
    "neftune_noise_alpha": Lacks("NEFTune noise"),
    "label_smoothing_factor": Lacks("label smoothing of the cross-entropy", (0,)),
    "accelerator_config.split_batches": Lacks("batch size that counts for all devices, but " + BATCH, (False,)),
    "fp8": Into("fp8.enabled"),
    "deepspeed": Differs("this file is not read. FSDP2 shards the model, and offloads nothing to the CPU"),
    "group_by_length": Differs("batches are drawn at random, since there is no padding to save"),
    "dataloader_drop_last": Differs("a short last batch is trained like any other"),
    "push_to_hub hub_model_id": Differs("nothing is uploaded. `meshtune export --push-to-hub` does that"),
    "fsdp fsdp_* ddp_* dataloader_* gradient_checkpointing_kwargs activation_offloading torch_compile_* tf32": Unused(),
    "remove_unused_columns save_only_model save_safetensors hub_* local_rank debug accelerator_config.*": Unused(),
    "torch_empty_cache_steps dataset_num_proc attn_implementation low_cpu_mem_usage pad_to_multiple_of fp8_*": Unused(),
    "precompute_ref_* trackio_* include_tokens_per_second": Unused(),
}
"""Those that axolotl has under the same names."""
ALL_ARGUMENTS: dict[str, Rule] = ARGUMENTS | {
    "per_device_train_batch_size": Into(BATCH, 8),
    "num_train_epochs": Into("step_scheduler.num_epochs", 3),
    "optim": Into("optimizer._target_", "adamw_torch_fused"),
    "lr_scheduler_type": Into("lr_scheduler.lr_decay_style", "linear"),
    "save_steps": Into("step_scheduler.ckpt_every_steps", 500),
    "model_name_or_path": To("model.pretrained_model_name_or_path"),
    "model_revision": To("model.revision"),
    "report_to": Into("wandb"),
    "run_name": Into("wandb.name"),
    "use_rslora": To("peft.use_rslora"),
    "use_dora": To("peft.use_dora"),
    "data_seed": Differs("the order of the samples follows seed", ()),
    "do_train": Lacks("run that does not train", (True,)),
    "do_predict predict_with_generate": Lacks("prediction after training, but `meshtune generate`", (False,)),
    "per_device_eval_batch_size eval_accumulation_steps eval_on_start eval_delay do_eval *_full_eval": Unused(),
    "overwrite_output_dir log_level* log_on_each_node disable_tqdm use_liger_kernel liger_kernel_config": Unused(),
    "include_num_input_tokens_seen average_tokens_across_devices skip_memory_metrics save_on_each_node": Unused(),
    "use_cache use_cpu prediction_loss_only": Unused(),
}


def set_method(run: Translation, method: str, *sources: str) -> None:
    run.method = method
    run.set("method.name", method, *sources)


def method_by_name(run: Translation, methods: Collection[str]) -> str | None:
    """For a tool whose command says the method, and whose file does not."""
    if "method.name" in run.overrides:
        return str(run.overrides["method.name"])
    named = [word for word in re.split(r"[^a-z]+", run.file.stem.lower()) if word in methods]
    if named:
        run.differs("method", f"the file's name suggests {named[-1]}. For another method, set method=NAME")
    return named[-1] if named else None


def data_parallel_ranks(run: Translation, in_file: int | None = None, per_replica: int = 1) -> int:
    """`in_file` is the number of processes, if the file implies one. `per_replica` of them share their samples."""
    processes = run.count("num_processes") or in_file or run.ranks
    if not processes:
        run.differs(
            BATCH,
            "the file's batch is that of one device, and one was counted. For a run of N, set num_processes=N",
        )
    return max(1, (processes or 1) // per_replica)


def translate_batch(run: Translation, per_device: str, ranks: int, samples_per_row: int = 1) -> None:
    size, steps = run.count(per_device), run.count("gradient_accumulation_steps")
    rows, left_over = divmod(size * steps * ranks, samples_per_row)
    product = f"{per_device} {size} x gradient_accumulation_steps {steps} x {ranks} rank(s)"
    if left_over and BATCH not in run.overrides:
        run.refuse(per_device, f"{product} is no multiple of num_generations. Set num_processes, or {BATCH}")
    run.ours[BATCH] = rows
    run.mentioned.update((per_device, "gradient_accumulation_steps"))
    if BATCH not in run.overrides:
        per_row = f" / {samples_per_row} generations" if samples_per_row > 1 else ""
        run.account.carry(product + per_row, BATCH, rows)


def translate_length(run: Translation, epochs: str) -> None:
    """In the tools, `max_steps` holds whatever the epochs are."""
    if (run.number("max_steps") or 0) > 0:
        run.set("step_scheduler.max_steps", run.count("max_steps"), "max_steps")
    else:
        run.set("step_scheduler.num_epochs", run.number(epochs), epochs)
    norm = run.number("max_grad_norm")
    run.set("clip_grad_norm.max_norm", norm if norm > 0 else None, "max_grad_norm")


def translate_optimizer(run: Translation, key: str) -> None:
    run.set("optimizer.lr", run.number("learning_rate"), "learning_rate")
    target = run.choice(key, _OPTIMIZERS)
    if target != "torch.optim.Muon":
        run.set("optimizer._target_", target, key)
    if run.get(key) in _ROUNDED_ADAMW:
        run.differs(key, f"AdamW keeps its state in fp32, which takes more memory than {run.get(key)} and rounds less")
    if target != "torch.optim.SGD" and ("adam_beta1" in run or "adam_beta2" in run):
        run.set("optimizer.betas", [run.number("adam_beta1"), run.number("adam_beta2")], "adam_beta1", "adam_beta2")
    if target != "torch.optim.SGD" and "adam_epsilon" in run:
        run.set("optimizer.eps", run.number("adam_epsilon"), "adam_epsilon")
    run.set("optimizer.weight_decay", run.number("weight_decay"), "weight_decay")
    saved = " ".join(run.ours.get("peft.modules_to_save", ()))
    if target == "torch.optim.Muon" or run.switch("use_muon"):
        use_muon(run, "use_muon" if "use_muon" in run else key)  # Theirs decay every weight.
    elif run.ours["optimizer.weight_decay"] and (not run.has_adapter or "norm" in saved):
        run.set("param_groups", [{"match": _NOT_DECAYED, "weight_decay": 0}], "weight_decay")


def use_muon(run: Translation, key: str) -> None:
    """The tools scale its updates to the size of AdamW's, which is not torch's default."""
    run.set("optimizer._target_", "torch.optim.Muon", key)
    run.set("optimizer.adjust_lr_fn", "match_rms_adamw", key)


def translate_lora_plus(run: Translation) -> None:
    if run.has_adapter and (ratio := run.number("loraplus_lr_ratio")):
        if run.ours.get("peft.use_dora") or run.ours.get("peft.modules_to_save"):
            run.lack("loraplus_lr_ratio", "LoRA+ beside DoRA or modules that are trained in full")
        run.set("param_groups", [{"match": "lora_B", "lr": _times_rate(run, ratio)}], "loraplus_lr_ratio")


def _times_rate(run: Translation, factor: float) -> float | None:
    rate = run.final("optimizer.lr")
    return times(rate, factor) if isinstance(rate, int | float) else None


def translate_schedule(run: Translation, key: str, floor_ratio: str = "lr_scheduler_kwargs.min_lr_rate") -> None:
    run.set("lr_scheduler.lr_decay_style", run.choice(key, _SCHEDULES), key)
    if run.get(key) != "constant":  # That one has no warm-up, whatever the file says.
        source = "warmup_steps" if run.number("warmup_steps") else "warmup_ratio"
        if amount := run.number(source):
            is_share = amount < 1 or source == "warmup_ratio"
            ours = "lr_scheduler.lr_warmup_ratio" if is_share else "lr_scheduler.lr_warmup_steps"
            if not run.overrides.keys() & {"lr_scheduler.lr_warmup_ratio", "lr_scheduler.lr_warmup_steps"}:
                run.set(ours, amount, source)
            run.set("lr_scheduler.init_lr", 0)
    if floor_ratio in run and run.ours["lr_scheduler.lr_decay_style"] == "cosine":
        run.set("lr_scheduler.min_lr", _times_rate(run, run.number(floor_ratio)), floor_ratio)
    elif run.get(key) == "cosine_with_min_lr" and (floor := "lr_scheduler_kwargs.min_lr") in run:
        run.set("lr_scheduler.min_lr", run.number(floor), floor)


def translate_precision(run: Translation) -> None:
    precision = run.choice("bf16", {True: "bf16", False: "fp32", "auto": "auto", "full": "bf16"})
    if run.switch("fp16") and precision != "bf16":
        run.differs("fp16", "meshtune computes in bf16 where the device has it, and else in fp32")
        precision = "auto"
    run.set("precision", precision, "bf16", "fp16")


def eval_strategy(run: Translation) -> object:
    """None if the file does not validate. Older files have the longer name."""
    strategy = run.get("eval_strategy") or run.get("evaluation_strategy")
    return None if strategy in ("no", False) else strategy


def translate_intervals(run: Translation) -> None:
    """When to save and to validate. YAML reads the strategy `no` as false."""
    saving, validating = run.get("save_strategy"), eval_strategy(run)
    if saving in ("no", False):
        run.set("checkpoint.enabled", False, "save_strategy")
    else:
        _set_interval(run, "step_scheduler.ckpt_every_steps", saving, "save_strategy", "save_steps")
    if validating or "eval_steps" in run:
        steps = "eval_steps" if "eval_steps" in run or validating != "steps" else "logging_steps"
        _set_interval(run, "step_scheduler.val_every_steps", validating, "eval_strategy", steps)
    if not run.ours.get("checkpoint.keep_last"):  # A limit of 0 is none.
        run.set("checkpoint.keep_last", None, "save_total_limit")
    if run.switch("load_best_model_at_end"):
        run.set("checkpoint.keep_best", True, "load_best_model_at_end")
        run.differs("load_best_model_at_end", "the best step's model is in best/, and final/ is the last step's")


def _set_interval(run: Translation, ours: str, strategy: object, *sources: str) -> None:
    """An interval below 1 is a share of the run, for which the nearest that we have is an epoch."""
    steps = run.number(sources[1])
    if strategy != "epoch" and (steps or 0) >= 1:
        run.set(ours, steps, *sources)
    else:
        each_epoch(run, ours, *sources)


def each_epoch(run: Translation, ours: str, *sources: str) -> None:
    if not run.final("dataset.streaming"):  # A stream has no epochs.
        run.set(ours, "epoch", *sources)


def translate_trackers(run: Translation) -> None:
    for name in run.names("report_to"):
        if name in ("wandb", "mlflow", "tensorboard"):
            run.set(name, {}, "report_to")
        elif name != "none":
            run.differs("report_to", f"meshtune logs to wandb, tensorboard or mlflow, and sends nothing to {name}")
    for section, key in (("wandb", "name"), ("mlflow", "run_name")):
        if section in run.ours and "run_name" in run:
            run.set(f"{section}.{key}", run.get("run_name"), "run_name")


def hold_out(run: Translation, key: str) -> None:
    if (share := run.number(key) or 0) >= 1:
        run.lack(key, "number of held-out rows, but a share such as 0.05", 0)
    elif share:
        run.set("dataset.validation_share", share, key)


def pack(run: Translation, key: str) -> None:
    """Call it once the length is set. A pack then counts as the tool's packed row does."""
    if run.method != "sft":
        run.lack(key, f"packing for {run.method}", False)
    run.set("packed_sequence.packed_sequence_size", run.final("dataset.max_length"), key)


def continue_adapter(run: Translation, key: str, folder: str) -> None:
    """The tools take the adapter's structure from its folder, and ignore the file's."""
    run.set("model.base_model", run.ours.get("model.pretrained_model_name_or_path"), key)
    run.set("model.pretrained_model_name_or_path", folder, key)
    run.ours = {name: value for name, value in run.ours.items() if not re.match(r"peft\.(?!dropout)", name)}
    if run.has_adapter:
        run.differs(key, "the rank, alpha and targets are this adapter's, and the dropout is the file's")
    if run.ours.pop("model.revision", "main") != "main":
        run.refuse(key, "an adapter's base model has the revision that the adapter names. Remove the file's")


def translate_random_weights(run: Translation, key: str) -> None:
    if run.switch(key) and (name := run.ours.pop("model.pretrained_model_name_or_path", None)):
        run.set("model.config", name, key)
        run.set("model.tokenizer", run.ours.get("model.tokenizer", name), key)


def use_own_template(run: Translation, key: str) -> None:
    run.differs(
        key,
        f"the tokenizer's own chat template is used, and not the tool's copy called {run.get(key)}. Check it with "
        "`meshtune data`. For a base model, set dataset.chat_template to the id of its chat model, or to chatml",
    )


def check_roles(entry: Translation, key: str, roles: Iterable[tuple[object, object]]) -> None:
    """`roles` has words of the data, each with the role that the file gives it. We go by a word's usual meaning."""
    for word, role in roles:
        if _USUAL_ROLES.get(str(word), role) != role:
            entry.refuse(key, f"meshtune cannot read a turn from {word} as one from {role}. Rename it in the data")


def has_own_data(run: Translation) -> bool:
    """Whether an override in our spelling names other data, in place of all the file's."""
    return bool(run.overrides.keys() & {"dataset", "dataset.path"})
