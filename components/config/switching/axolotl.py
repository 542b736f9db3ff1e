"""The files of `axolotl train`."""

import os
import re
from functools import partial
from typing import Any

from meshtune.components.config.dataset import literal
from meshtune.components.config.switching import larger_models, trainer, trl
from meshtune.components.config.switching.rules import Differs, Into, Lacks, Table, To, Unused
from meshtune.components.config.switching.translation import Tool, Translation

_METHODS = {"dpo": "dpo", "ipo": "dpo", "kto": "kto", "orpo": "orpo", "simpo": "simpo", "grpo": "grpo"}
_HARMLESS_PLUGINS = ("LigerPlugin", "CutCrossEntropyPlugin", "KernelsPlugin", "SwanLabPlugin", "ExpertParallelPlugin")
_CHAT_TYPES = ("chat_template", "chat_template.default", "chat_template.argilla", "chat_template.argilla_chat")
_ROLES_IN_CAPITALS = (
    "{% for turn in messages %}{{ turn.role | upper }}: {{ turn.content }}"
    "{{ eos_token if turn.role == 'assistant' else '\\n' }}{% endfor %}{{ 'ASSISTANT:' if add_generation_prompt }}"
)
_ALPACA_TEMPLATES = {
    "alpaca": "alpaca",
    "alpaca:chat": _ROLES_IN_CAPITALS,
    "alpaca:chatml": "chatml",
    "alpaca:phi": None,
}
_PAIR_LAYOUTS = ("default", "intel", "icr", "ultra", "prompt_pairs", "argilla_chat")

TABLE = Table(
    trainer.ARGUMENTS,
    {f"trl.{key}": rule for key, rule in Table(trl.GRPO).items()},
    {
        # The model.
        "base_model": To("model.pretrained_model_name_or_path"),
        "revision_of_model model_revision": To("model.revision"),
        "tokenizer_config": To("model.tokenizer"),
        "overrides_of_model_config model_config": To("model.overrides"),
        "tokens special_tokens.additional_special_tokens": Into("model.new_tokens"),
        "special_tokens.eos_token tokens.eos_token": To("model.eos_token"),
        "special_tokens.pad_token tokens.pad_token": To("model.pad_token"),
        "*tokens.bos_token *tokens.unk_token": Differs("the tokenizer keeps its own"),
        "tokenizer_use_mistral_common": Differs("the tokenizer is transformers', and not mistral-common's"),
        "unfrozen_parameters": Into("model.freeze"),
        "base_model_config cls_model_config": Lacks("config from another source, but model.overrides"),
        "added_tokens_overrides fix_untrained_tokens shrink_embeddings": Lacks("such change to the vocabulary"),
        "reinit_weights": Into("model.config"),
        "processor_type": Differs(
            "the processor is the model's own, and its tower is frozen unless model.freeze is []"
        ),
        "image_size image_resize_algorithm": Differs("the processor alone resizes images, as model.processor says"),
        "load_in_4bit": Into("quantization.load_in_4bit"),
        "quantize_moe_experts": Into("quantization.experts"),
        "bnb_config_kwargs.bnb_4bit_quant_type": Into("quantization.bnb_4bit_quant_type", "nf4"),
        "bnb_config_kwargs.bnb_4bit_use_double_quant": Into("quantization.bnb_4bit_use_double_quant", True),
        "bnb_config_kwargs.llm_int8_skip_modules": Into("quantization.llm_int8_skip_modules"),
        "bnb_config_kwargs.bnb_4bit_compute_dtype": Differs("4-bit layers compute in the run's precision"),
        "model_quantization_config model_quantization_config_kwargs.dequantize": Into(""),
        "load_in_8bit": Lacks(larger_models.EIGHT_BITS, (False,)),
        "gptq use_onebitllms": Lacks(larger_models.OTHER_FORMAT, (False,)),
        "peft.loftq_config": Lacks("LoftQ"),
        "qat": Into("qat.enabled"),
        "qat.weight_dtype": Into("qat.quantizer_type", "int8"),
        "qat.activation_dtype": Into("qat.quantizer_type"),
        "qat.group_size": Into("qat.groupsize", 32),
        "qat.fake_quant_after_n_steps": To("qat.fake_quant_after_n_steps"),
        "qat.quantize_embedding": Lacks("rounding of the embedding", (False,)),
        "model_type type_of_model tokenizer_type tokenizer_use_fast tokenizer_legacy is_*_derived_model": Unused(),
        "resize_token_embeddings_to_32x mean_resizing_embeddings freeze_mm_modules num_labels": Unused(),
        "base_model_ignore_patterns bnb_config_kwargs.* gptq_* model_quantization_config_kwargs.*": Unused(),
        "quantization moe_bnb_fast moe_dequant_chunk_size": Unused(),
        # The adapter.
        "adapter": Into("peft"),
        "lora_model_dir": Into("model.pretrained_model_name_or_path"),
        "lora_r": To("peft.dim"),
        "lora_alpha": To("peft.alpha"),
        "lora_dropout": To("peft.dropout", 0),
        "lora_target_modules lora_target_linear": Into("peft.target_modules"),
        "lora_modules_to_save": Into("peft.modules_to_save"),
        "lora_exclude_modules": To("peft.exclude_modules"),
        "peft_use_dora": To("peft.use_dora"),
        "peft_use_rslora": To("peft.use_rslora"),
        "loraplus_lr_ratio": Into("param_groups"),
        "lora_target_parameters": Into("peft.target_parameters"),
        "lora_*_pattern peft_layer* peft_trainable_token_indices peft_ensure_weight_tying": Lacks("such LoRA option"),
        "peft_init_lora_weights": Lacks("other start for an adapter than peft's default", (True,)),
        "relora": Lacks("ReLoRA", (False,)),
        "lisa_n_layers": Lacks("LISA"),
        "lora_fan_in_fan_out lora_*_kernel lora_on_cpu qlora_* relora_* lisa_* loraplus_lr_embedding": Unused(),
        # The data.
        "datasets pretraining_dataset": Into("dataset"),
        "test_datasets": Into("validation_dataset"),
        "val_set_size": Into("dataset.validation_share"),
        "sequence_len": To("dataset.max_length", 512),
        "excess_length_strategy": Into("", "drop"),
        "train_on_inputs": To("dataset.train_on", None, "sft", {True: "all", False: "replies"}),
        "chat_template chat_template_jinja": Into("dataset.chat_template"),
        "chat_template_kwargs": To("dataset.chat_template_kwargs"),
        "default_system_message": Into("dataset.system"),
        "streaming": To("dataset.streaming"),
        "curriculum_sampling": To("dataset.shuffle", choices={True: False, False: True}),
        "sample_packing": Into("packed_sequence.packed_sequence_size"),
        "pretrain_multipack_attn": Differs("the documents of a pack do not see each other", (True,)),
        "dataset_exact_deduplication": Differs("rows that repeat are kept"),
        "max_prompt_len eval_sequence_len": Differs("dataset.max_length is the only limit on length"),
        "min_sample_len": Lacks("least length for a sample"),
        "s2_attention": Lacks("shifted sparse attention", (False,)),
        "use_pose": Lacks("skipping of positions", (False,)),
        "dataset_shard_num": Lacks("shards of a dataset, but dataset.limit"),
        "dataset_prepared_path dataset_processes dataset_keep_in_memory skip_prepare_dataset shuffle_*": Unused(),
        "sample_packing_* eval_sample_packing pad_to_sequence_len *multipack_* batch_flattening eot_tokens": Unused(),
        "push_dataset_to_hub hf_use_auth_token total_num_tokens": Unused(),
        # The updates.
        "micro_batch_size": Into(trainer.BATCH, 1),
        "batch_size": Into(trainer.BATCH),
        "num_epochs": Into("step_scheduler.num_epochs", 1),
        "learning_rate": Into("optimizer.lr"),
        "optimizer": Into("optimizer._target_", "adamw_torch_fused"),
        "lr_scheduler": Into("lr_scheduler.lr_decay_style", "cosine"),
        "cosine_min_lr_ratio": Into("lr_scheduler.min_lr"),
        "cosine_constant_lr_ratio lr_quadratic_warmup jagged_restart_steps": Lacks("such schedule"),
        "embedding_lr embedding_lr_scale lr_groups": Lacks("such rates, but param_groups"),
        "bf16": Into("precision", "auto"),
        "float32": Lacks("such key, but bf16=false", (False,)),
        "bfloat16 float16 torchdistx_path jagged_restart_*": Unused(),
        # axolotl's own code reads none of these.
        "adam_eps eta_min max_packed_sequence_len full_finetune torch_dtype": Unused(),
        # The methods.
        "rl reward_model": Into("method.name"),
        "rl_beta trl.beta orpo_alpha dpo_beta": Into("method.beta"),
        "dpo_loss_type": Into("method.loss", "sigmoid"),
        "trl.loss_type": Into("method.loss", "dapo"),
        "dpo_loss_weights": Into("method.sft_weight"),
        "dpo_label_smoothing": Into("method.label_smoothing"),
        "simpo_gamma": To("method.gamma", 0.5, "simpo"),
        "cpo_alpha": Into("", 1),
        "kto_desirable_weight": To("method.desirable_weight", only="kto"),
        "kto_undesirable_weight": To("method.undesirable_weight", only="kto"),
        "dpo_use_weighting center_rewards_coefficient use_eaft scaling_softmax": Lacks("such term"),
        "process_reward_model": Lacks("process reward models", (False,)),
        "trainer_cls trl.rollout_func": Lacks("trainer or rollouts of your own"),
        "plugins": Into(""),
        "dpo_use_liger_kernel dpo_padding_free trl.use_liger_loss vllm eaft_*": Unused(),
        # The ranks.
        "tensor_parallel_size": To("distributed.tp_size"),
        "context_parallel_size sequence_parallel_degree": To("distributed.cp_size"),
        "dp_shard_size dp_replicate_size ray_num_workers": Into(trainer.BATCH),
        "expert_parallel_size": To("distributed.ep_size"),
        "expert_parallel_token_capacity": Differs("an expert takes every token that is sent to it"),
        "gradient_checkpointing": To(
            "distributed.activation_checkpointing",
            choices={True: True, False: False, "offload": True, "offload_disk": True},
        ),
        "use_ray": Differs("the ranks start on this machine, and not through Ray"),
        "liger_* flash_* flex_* *_attention *_attn_impl *_kernel *_kernels use_*moe tiled_mlp* chunked_*": Unused(),
        "cut_cross_entropy experts_implementation llama4_linearized_experts experimental_skip_move_to_device": Unused(),
        "ddp device_map *_memory* layer_offloading selective_checkpointing heads_k_stride ring_attn_func": Unused(),
        "expert_parallel_* gc_* deepcompile embeddings_skip_upcast strict": Unused(),
        # Saving, validation and logs.
        "saves_per_epoch": Into("step_scheduler.ckpt_every_steps"),
        "evals_per_epoch": Into("step_scheduler.val_every_steps"),
        "save_total_limit": To("checkpoint.keep_last", 4),
        "early_stopping_patience": To("evaluation.patience"),
        "wandb_project": To("wandb.project"),
        "wandb_entity wandb_name wandb_mode": Into("wandb"),
        "use_tensorboard": Into("tensorboard"),
        "mlflow_tracking_uri": To("mlflow.tracking_uri"),
        "mlflow_experiment_name": To("mlflow.experiment_name"),
        "mlflow_run_name": To("mlflow.run_name"),
        "loss_watchdog_threshold": Differs("a high loss does not stop the run"),
        "use_comet use_swanlab use_trackio use_otel_metrics": Differs("nothing is sent there"),
        "do_bench_eval do_causal_lm_eval generate_samples": Differs("this evaluation is not run"),
        "eval_* wandb_* use_wandb use_mlflow comet_* swanlab_* otel_* gradio_* profiler_* loss_watchdog_*": Unused(),
        "auto_resume_from_checkpoints save_first_step include_tkps hf_mlflow_log_artifacts bench_*": Unused(),
    },
)
DATASET = Table(
    {
        "path": To("dataset.path"),
        "name": To("dataset.name"),
        "split": To("dataset.split"),
        "revision": To("dataset.revision"),
        "data_files": Into("dataset.path"),
        "type": Into("dataset.format"),
        "type.field_instruction type.field_input type.format type.no_input_format": Into("dataset.prompt"),
        "type.field_prompt type.prompt_format": Into("dataset.prompt"),
        "type.field_system type.system_prompt type.system_format": Into("dataset.system"),
        "type.field_output type.field_completion type.completion_format": Into("dataset.completion"),
        "field text_column": Into("dataset.text"),
        "field_messages": Into("dataset.messages"),
        "field_chosen type.field_chosen type.chosen_format": Into("dataset.chosen"),
        "field_rejected type.field_rejected type.rejected_format": Into("dataset.rejected"),
        "type.field_label": Into("dataset.label"),
        "chat_template chat_template_jinja": Into("dataset.chat_template"),
        "roles_to_train": Lacks("labels for other roles than the assistant's", (None, ["assistant"], ["gpt"])),
        "train_on_eos train_on_eot": Lacks("other rule for stop tokens", ("turn",)),
        "field_tools": Lacks("other column for the tools", ("tools",)),
        "message_field_training*": Differs("a turn's flag counts only under the names in docs/data.md"),
        "drop_system_message": Lacks("dropping of system turns", (False,)),
        "shards skip": Lacks("such choice of rows, but dataset.limit"),
        "input_transform conversation": Lacks("such wording of a row"),
        # Each usual spelling of a turn is read anyway, and any other stops the run.
        "message_property_mappings message_field_* roles field_thinking template_thinking_key": Unused(),
        "split_thinking ds_type trust_remote_code preprocess_shards": Unused(),
    }
)


def _recognises(keys: dict[Any, Any]) -> bool:
    return "base_model" in keys


def _translate(run: Translation) -> None:
    method = "reward" if run.switch("reward_model") else run.choice("rl", _METHODS)
    trainer.set_method(run, method or "sft", "rl", "reward_model")
    run.has_adapter = bool(run.choice("adapter", {"lora": True, "qlora": True}))
    run.apply_table()
    if others := [name for name in run.names("plugins") if not name.endswith(_HARMLESS_PLUGINS)]:
        run.lack("plugins", " or ".join(name.rpartition(".")[2] for name in others))
    _translate_model(run)
    _translate_4bit(run)
    _translate_qat(run)
    larger_models.translate_fp8(run, "tensorwise")
    if run.has_adapter:
        _translate_adapter(run)
    _translate_loss(run)
    _translate_data(run)
    _translate_batch(run)
    trainer.translate_length(run, "num_epochs")
    if "learning_rate" not in run and "optimizer.lr" not in run.overrides:
        run.refuse("learning_rate", "this key is required")
    trainer.translate_optimizer(run, "optimizer")
    if run.get("optimizer") == "muon":
        if "adam_beta1" not in run or "adam_beta2" not in run:
            run.set("optimizer.betas", [0.95, 0.95])
        run.differs("optimizer", "this is axolotl's Muon for one device. Its sharded one is another implementation")
    trainer.translate_lora_plus(run)
    _translate_schedule(run)
    trainer.translate_precision(run)
    _translate_reports(run)


def _translate_model(run: Translation) -> None:
    trainer.translate_random_weights(run, "reinit_weights")
    run.set_names("model.new_tokens", "tokens", "special_tokens.additional_special_tokens")
    if patterns := run.names("unfrozen_parameters"):
        if any(re.search(r"\[\d*:?\d*\]$", pattern) for pattern in patterns):
            run.lack("unfrozen_parameters", "training of some rows of a weight")
        # axolotl matches from a name's start, and takes a dot literally unless a plus follows.
        trained = "|".join(re.sub(r"\.(?!\+)", r"\\.", pattern) for pattern in patterns)
        run.set("model.freeze", [f"^(?!{trained})"], "unfrozen_parameters")


def _translate_4bit(run: Translation) -> None:
    is_stored = run.choice("model_quantization_config", {"Mxfp4Config": True, "FineGrainedFP8Config": True})
    if is_stored and not run.switch("model_quantization_config_kwargs.dequantize"):
        run.differs("model_quantization_config", "the weights are dequantized as they load, and none is quantized")
    if not run.switch("load_in_4bit"):
        return
    if run.get("adapter") == "lora":
        run.differs("load_in_4bit", "as in axolotl, no linear layer is quantized unless the adapter is qlora")
        return
    kind, double, skipped = (
        f"bnb_config_kwargs.{key}"
        for key in ("bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "llm_int8_skip_modules")
    )
    larger_models.use_nf4(run, "load_in_4bit", "load_in_4bit", kind, double)
    if run.switch("quantize_moe_experts"):
        run.set("quantization.experts", True, "quantize_moe_experts")
    if names := run.names(skipped) or (["out_proj"] if "falcon-h1" in larger_models.family(run) else []):
        run.set("quantization.llm_int8_skip_modules", names, skipped)
        if "lm_head" not in names:
            run.differs(skipped, "the output head is left out too, although the list lacks it")


def _translate_qat(run: Translation) -> None:
    if not any(key.partition(".")[0] == "qat" and key in run for key in run.values):
        return
    weights, activations = run.get("qat.weight_dtype"), run.get("qat.activation_dtype")
    if weights != "int4" or activations not in (None, "int8"):
        run.lack(
            "qat", f"training for {weights} weights with {activations or 'exact'} activations, but for int4 and int8"
        )
        return
    run.set("qat.enabled", True, "qat.weight_dtype")
    quantizer = "int8_dynact_int4weight" if activations else "int4_weight_only"
    run.set("qat.quantizer_type", quantizer, "qat.weight_dtype", "qat.activation_dtype")
    run.set("qat.groupsize", run.count("qat.group_size"), "qat.group_size")
    symmetric = (
        ", and the other weights are rounded without the zero point that axolotl trains with" if activations else ""
    )
    run.differs("qat", f"the output head is left exact{symmetric}")


def _translate_adapter(run: Translation) -> None:
    if "lora_model_dir" in run:
        trainer.continue_adapter(run, "lora_model_dir", run.get("lora_model_dir"))
        return
    for key in ("lora_r", "lora_alpha"):
        if key not in run:
            run.refuse(key, "an adapter needs this key")
    targets = run.get("lora_target_modules") or None
    if run.switch("lora_target_linear"):
        if re.search("embed|lm_head|wte", str(targets)):
            run.lack("lora_target_linear", "all-linear beside an embedding. List every module instead", False)
        targets = "all-linear"
    run.set_names("peft.target_parameters", "lora_target_parameters")
    if targets is None and "peft.target_parameters" in run.ours:
        targets = []
    run.set("peft.target_modules", targets, "lora_target_modules", "lora_target_linear")
    if run.switch("lora_target_linear"):
        larger_models.check_all_linear(run, "lora_target_linear")
    run.set_names("peft.modules_to_save", "lora_modules_to_save")


def _translate_loss(run: Translation) -> None:
    if run.method in ("sft", "reward"):
        return
    key = next((key for key in ("trl.beta", "rl_beta", "dpo_beta", "orpo_alpha") if key in run), "rl_beta")
    run.set("method.beta", run.number(key) if key in run else 0 if run.method == "grpo" else 0.1, key)
    if run.get("rl") == "ipo":
        run.set("method.loss", "ipo", "rl")
    elif run.method == "dpo":
        trl.translate_dpo_loss(run, "dpo_loss_type", "dpo_loss_weights", "dpo_label_smoothing")
    elif run.method == "grpo":
        trl.translate_grpo(run, "trl.", [])
    elif run.method == "orpo":
        run.differs("rl", trl.ORPO_DIFFERS)
    elif run.method == "simpo" and run.number("cpo_alpha"):
        run.lack("cpo_alpha", "cross-entropy beside SimPO's loss, which axolotl adds by default", 0)


def _translate_data(run: Translation) -> None:
    source = "pretraining_dataset" if "pretraining_dataset" in run else "datasets"
    if isinstance(path := run.values.get("pretraining_dataset"), str):
        run.values[source] = [{"path": path}]
    step = partial(_translate_dataset, run, source == "pretraining_dataset")
    run.datasets = run.dataset_list(source, DATASET, step)
    if source == "pretraining_dataset":
        run.set("dataset.streaming", True, source)
    if tests := run.dataset_list("test_datasets", DATASET, step):
        for keys in tests if "dataset.chat_template" in run.overrides else ():
            keys.pop("chat_template", None)  # They then take the override from the training data.
        split = "test" if run.method in ("sft", "reward") else "train"  # axolotl has two loaders, which differ in this.
        run.ours["validation_dataset"] = [{"split": split, **keys} if _is_on_hub(keys) else keys for keys in tests]
    trainer.hold_out(run, "val_set_size")
    if "default_system_message" in run:
        run.differs("default_system_message", "as in axolotl, no sample gets it. To train with it, set dataset.system")
    if run.get("excess_length_strategy") != "truncate" and run.method != "reward":
        run.differs("sequence_len", "a longer chat is cut and counted, where axolotl leaves it out")
    if run.switch("sample_packing"):
        trainer.pack(run, "sample_packing")


def _is_on_hub(keys: dict[str, Any]) -> bool:
    path = str(keys.get("path"))
    # A dot before a digit is a version's, and any other is that of a file's ending.
    return re.fullmatch(r"[\w-]+/([\w-]|\.\d)+", path) is not None and not os.path.exists(path)  # noqa: PTH110


def _translate_dataset(run: Translation, is_pretraining: bool, entry: Translation) -> None:
    trl.translate_files(entry)
    kind = str(entry.get("type"))
    family, _, layout = kind.partition(".")
    if is_pretraining or kind == "completion":
        entry.set("dataset.text", f"{{{entry.get('field') or entry.get('text_column') or 'text'}}}", "type", "field")
    elif kind in _ALPACA_TEMPLATES:
        entry.set("dataset.format", "alpaca", "type")
        if template := _ALPACA_TEMPLATES[kind]:
            entry.set("dataset.chat_template", template, "type")
        else:
            trainer.use_own_template(entry, "type")
        entry.differs("type", trainer.ALPACA_DIFFERS)
    elif kind in _CHAT_TYPES or kind == "bradley_terry.chat_template":
        _translate_chat(run, entry)
        if family == "bradley_terry":
            entry.set("dataset.prompt", "{input}", "type")
    elif family in ("chatml", "llama3") and layout in _PAIR_LAYOUTS:
        if column := {"intel": "question", "icr": "input"}.get(layout):
            entry.set("dataset.prompt", f"{{{column}}}", "type")
        if family == "chatml":
            entry.set("dataset.chat_template", "chatml", "type")
        else:
            trainer.use_own_template(entry, "type")
    elif any(key.startswith("type.") for key in entry.values):
        _translate_own_format(entry)
    elif "type" in entry:
        entry.lack("type", f"wording called {kind}. Without one, the format is found from the columns")
    elif "rl" in run and run.final("dataset.chat_template") is None:
        entry.differs(
            "type",
            "a prompt that is plain text gets the chat template. If the rows are worded already, set "
            "dataset.chat_template=none and dataset.parse_special_tokens=true",
        )


def _translate_chat(run: Translation, entry: Translation) -> None:
    if isinstance(roles := entry.get("roles"), dict):
        words = [(word, role) for role, listed in roles.items() if isinstance(listed, list) for word in listed]
        trainer.check_roles(entry, "roles", words)
    if entry.get("field_messages") not in (None, "messages"):
        entry.set("dataset.messages", entry.get("field_messages"), "field_messages")
    for side in ("chosen", "rejected"):
        if entry.get(key := f"field_{side}") not in (None, side):
            entry.set(f"dataset.{side}", f"{{{entry.get(key)}}}", key)
    owner = entry if "chat_template" in entry or "chat_template_jinja" in entry else run
    name = str(owner.get("chat_template") or "tokenizer_default")
    if "chat_template_jinja" in owner and (name == "jinja" or "chat_template" not in owner):
        entry.set("dataset.chat_template", owner.get("chat_template_jinja"), "type")
    elif name in ("chatml", "alpaca"):
        entry.set("dataset.chat_template", name, "type")
    elif name != "tokenizer_default":
        trainer.use_own_template(owner, "chat_template")


def _translate_own_format(entry: Translation) -> None:
    """A `type` that is a section names the columns, and words the prompt without a chat template."""
    if entry.method in ("sft", "reward"):
        _translate_instruction(entry)
        entry.set("dataset.completion", _with_columns(entry, "{output}"), "type.field_output")
    else:
        for name in ("prompt", *(("completion",) if entry.method == "kto" else ("chosen", "rejected"))):
            if name == "prompt" or entry.method != "grpo":
                key = f"type.{name}_format"
                wording = _with_columns(entry, entry.get(key) or f"{{{name}}}")
                entry.set(f"dataset.{name}", wording, key, f"type.field_{name}")
        if entry.method == "kto":
            entry.set("dataset.label", _with_columns(entry, "{label}"), "type.field_label")
        entry.set("dataset.system", "")  # That column counts only where the prompt's wording has it.
    entry.set("dataset.chat_template", "none")
    entry.set("dataset.parse_special_tokens", True)  # The wording spells the markers of turns itself.


def _translate_instruction(entry: Translation) -> None:
    """axolotl has one wording for a row with an input and one for a row without. We have one for all."""
    bare = entry.get("type.no_input_format") or "{instruction} "
    wording = entry.get("type.format") or ("{instruction} {input} " if entry.get("type.field_input") else bare)
    if wording != bare:
        entry.differs("type.format", f"it words every row, where axolotl words one with no input as {bare!r:.200}")
    elif "type.format" not in entry:
        entry.differs("type", "a column `input` is not used. If the rows have one, set field_input and format")
    prompt, system = _with_columns(entry, wording), literal(entry.get("type.system_prompt") or "")
    if entry.get("type.field_system") not in (None, "system"):
        system = _with_columns(entry, "{system}")
    around = str(entry.get("type.system_format") or "{system}")
    if system:
        prompt = around.replace("{system}", system) + prompt
    if system or "type.system_format" in entry:
        entry.differs("type", "a column `system` goes first, before a blank line, and is not worded by system_format")
    sources = ("format", "no_input_format", "field_instruction", "field_input", "system_prompt", "system_format")
    entry.set("dataset.prompt", prompt, *(f"type.{key}" for key in sources))


def _with_columns(entry: Translation, wording: object) -> str:
    """In axolotl's wording `{input}` is a role, and `field_input` names its column."""

    def column(match: re.Match[str]) -> str:
        return f"{{{entry.get(f'type.field_{match[1]}') or match[1]}}}" if match[1] else match[0]

    return re.sub(r"\{\{|\{(\w+)\}", column, str(wording))


def _translate_batch(run: Translation) -> None:
    if "batch_size" in run and "gradient_accumulation_steps" in run:
        run.refuse("batch_size", "axolotl takes this or gradient_accumulation_steps. To keep that, set batch_size=null")
    elif "batch_size" in run:
        run.values["gradient_accumulation_steps"] = max(1, run.count("batch_size") // run.count("micro_batch_size"))
    cp_size = run.count("context_parallel_size") or run.count("sequence_parallel_degree") or 1
    per_replica, in_file = (run.count("tensor_parallel_size") or 1) * cp_size, run.count("ray_num_workers")
    ep_size = run.count("expert_parallel_size") or 1  # In axolotl it adds ranks, which get samples of their own.
    if "dp_shard_size" in run or (ep_size > 1 and not in_file):
        in_file = (run.count("dp_shard_size") or 1) * (run.count("dp_replicate_size") or 1) * ep_size * per_replica
    generations = run.count("trl.num_generations") if run.method == "grpo" else 1
    trainer.translate_batch(
        run, "micro_batch_size", trainer.data_parallel_ranks(run, in_file, per_replica), generations
    )


def _translate_schedule(run: Translation) -> None:
    if "warmup_steps" not in run and "warmup_ratio" not in run and run.get("lr_scheduler") != "constant":
        run.values["warmup_ratio"] = 0.03
        run.differs("warmup_ratio", "it is axolotl's default of 0.03, without its limit of 100 steps")
    if run.get("warmup_steps") == 0 and "warmup_ratio" in run:
        run.values["warmup_ratio"] = 0  # Unlike the Trainer, axolotl lets even 0 steps win.
    if run.number("warmup_steps") == 1:
        run.values["warmup_steps"] = 2  # As axolotl does.
    floor = "cosine_min_lr_ratio" if "cosine_min_lr_ratio" in run else "lr_scheduler_kwargs.min_lr_rate"
    trainer.translate_schedule(run, "lr_scheduler", floor)


def _translate_reports(run: Translation) -> None:
    trainer.translate_intervals(run)
    if run.number("saves_per_epoch") and "checkpoint.enabled" not in run.ours:
        trainer.each_epoch(run, "step_scheduler.ckpt_every_steps", "saves_per_epoch")
    if run.number("evals_per_epoch"):
        trainer.each_epoch(run, "step_scheduler.val_every_steps", "evals_per_epoch")
        if run.number("evals_per_epoch") > 1 and "early_stopping_patience" in run:
            run.differs("early_stopping_patience", "validation runs once in an epoch, so this counts epochs")
    for name in ("entity", "name", "mode") if "wandb_project" in run else ():
        if f"wandb_{name}" in run:
            run.set(f"wandb.{name}", run.get(f"wandb_{name}"), f"wandb_{name}")
    if run.switch("use_tensorboard"):
        run.set("tensorboard", {}, "use_tensorboard")


TOOL = Tool("axolotl", TABLE, _recognises, _translate)
