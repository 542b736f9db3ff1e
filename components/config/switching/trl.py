"""The files of `trl sft --config` and its siblings."""

from typing import Any

from meshtune.components.config.switching import larger_models, trainer
from meshtune.components.config.switching.account import NO_LIMIT
from meshtune.components.config.switching.rules import Differs, Into, Lacks, Rule, Table, To, Unused, same
from meshtune.components.config.switching.translation import Tool, Translation

_METHODS = ("sft", "dpo", "kto", "orpo", "reward", "grpo")
_OTHER_METHODS = ("rloo", "cpo", "simpo", "ppo", "gkd", "bco", "prm", "xpo", "nash", "online")
_DPO_LOSSES = ("sigmoid", "ipo", "hinge", "robust")
_OWN_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")
ORPO_DIFFERS = "ORPO's cross-entropy is the paper's mean over each chosen reply, and not TRL's mean over the batch"


GRPO: dict[str, Rule] = {
    "reward_funcs": Into("method.rewards", only="grpo"),
    "reward_weights": To("method.reward_weights", only="grpo"),
    "num_generations": To("method.num_generations", 8, "grpo"),
    "num_iterations": To("method.num_iterations", only="grpo"),
    "epsilon": To("method.epsilon", only="grpo"),
    "epsilon_high": To("method.epsilon_high", only="grpo"),
    "importance_sampling_level": To("method.importance_sampling_level", only="grpo"),
    "mask_truncated_completions": To("method.mask_truncated_completions", only="grpo"),
    "scale_rewards": To(
        "method.scale_rewards", None, "grpo", same("group", "batch", "none") | {True: "group", False: "none"}
    ),
    "max_completion_length": To("generation.max_new_tokens", 512, "grpo"),
    "temperature": To("generation.temperature", only="grpo"),
    "top_p": To("generation.top_p", only="grpo"),
    "chat_template_kwargs": To("dataset.chat_template_kwargs"),
    "top_k min_p generation_kwargs": Lacks("such rule for sampling, but temperature and top_p", (None, 0, -1)),
    "repetition_penalty": Lacks("repetition penalty", (1,)),
    "generation_batch_size steps_per_generation": Lacks("rollouts for several steps at once"),
    "multi_objective_aggregation": Lacks("normalising of each reward alone", ("sum_then_normalize",)),
    "sync_ref_model": Lacks("reference that follows the model", (False,)),
    "delta off_policy_mask_threshold use_bias_correction_kl entropy_coef use_adaptive_entropy": Lacks("such term"),
    "top_entropy_quantile": Lacks("masking by entropy", (1,)),
    "vllm_structured_outputs_regex vllm_guided_decoding_regex": Lacks("constrained sampling"),
    "use_vllm": Differs("the ranks sample for themselves. To use a `vllm serve`, set generation.vllm.url"),
    "vllm_* ref_model_mixup_alpha ref_model_sync_steps log_completions* num_completions_to_print": Unused(),
}
"""axolotl has these too, in its section `trl`."""

TABLE = Table(
    trainer.ALL_ARGUMENTS,
    GRPO,
    {
        "learning_rate": Into("optimizer.lr", {"sft": 2e-5, "reward": 1e-4, "*": 1e-6}),
        "bf16": Into("precision", "auto"),
        "gradient_checkpointing": To("distributed.activation_checkpointing", True),
        "dtype torch_dtype": Unused(),
        "model_init_kwargs": Lacks("arguments for from_pretrained, but model.overrides"),
        "eos_token": To("model.eos_token"),
        "pad_token": To("model.pad_token"),
        "router_aux_loss_coef": Into("model.overrides"),
        # The adapter.
        "use_peft": Into("peft"),
        "lora_r": To("peft.dim", 16),
        "lora_alpha": To("peft.alpha", 32),
        "lora_dropout": To("peft.dropout", 0.05),
        "lora_target_modules": Into("peft.target_modules"),
        "lora_modules_to_save": Into("peft.modules_to_save"),
        "lora_target_parameters": Into("peft.target_parameters"),
        "load_in_4bit": Into("quantization.load_in_4bit"),
        "bnb_4bit_quant_type": Into("quantization.bnb_4bit_quant_type", "nf4"),
        "use_bnb_nested_quant": Into("quantization.bnb_4bit_use_double_quant", False),
        "load_in_8bit": Lacks(larger_models.EIGHT_BITS, (False,)),
        "lora_task_type bnb_4bit_*": Unused(),
        # The data.
        "dataset_name": Into("dataset.path"),
        "datasets": Into("dataset"),
        "dataset_config": To("dataset.name"),
        "dataset_train_split": To("dataset.split"),
        "dataset_test_split": Into("validation_dataset.split", "test"),
        "test_split_size": Into("dataset.validation_share"),
        "dataset_streaming streaming": To("dataset.streaming"),
        "dataset_text_field": Into("dataset.text", only="sft"),
        "chat_template_path": To("dataset.chat_template"),
        "max_length max_seq_length": Into("dataset.max_length", {"grpo": NO_LIMIT, "*": 1024}),
        "assistant_only_loss completion_only_loss": Into("dataset.train_on", only="sft"),
        "packing": Into("packed_sequence.packed_sequence_size", only="sft"),
        "packing_strategy": Lacks("samples that are cut in two to fill a pack", ("bfd",)),
        "train_sampling_strategy": To(
            "dataset.shuffle", {"kto": "sequential"}, choices={"random": True, "sequential": False}
        ),
        "shuffle_dataset": To("dataset.shuffle", only="grpo"),
        "truncation_mode": Lacks("cutting from the left", ("keep_start",)),
        "max_prompt_length": Differs("a prompt has no limit of its own, and dataset.max_length cuts a sample's end"),
        "dataset_kwargs": Lacks("such options for the data"),
        "padding_free eval_packing": Unused(),
        # The methods.
        "beta": To("method.beta", {"grpo": 0, "*": 0.1}, "dpo kto orpo grpo"),
        "loss_type": Into("method.loss", {"dpo": "sigmoid", "grpo": "dapo"}),
        "loss_weights": Into("method.sft_weight", only="dpo"),
        "label_smoothing": Into("method.label_smoothing", only="dpo"),
        "desirable_weight": To("method.desirable_weight", only="kto"),
        "undesirable_weight": To("method.undesirable_weight", only="kto"),
        "reward_model_name_or_path": Into("method.rewards", only="grpo"),
        "f_divergence_type": Lacks("other divergence for DPO", ("reverse_kl",)),
        "ld_alpha use_weighting rpo_alpha center_rewards_coefficient": Lacks("such term"),
        "disable_dropout": Differs("dropout is on for sft, and off for the other methods", ()),
        "cast_lm_head_to_fp32 ds3_* cache_implementation use_transformers_* log_* use_liger_loss": Unused(),
        # The launcher.
        "env": Differs("these variables are not set. Export them in the shell", ()),
        "accelerate_config config_file": Differs("it is not read, so give its num_processes. FSDP2 shards the model"),
        "num_machines machine_rank main_process_* mixed_precision multi_gpu ignore_bias_buffers": Unused(),
    },
)
_DATASET = Table(
    {
        "path": To("dataset.path"),
        "name": To("dataset.name"),
        "split": To("dataset.split"),
        "data_files": Into("dataset.path"),
        "data_dir": Lacks("folder inside a hub dataset"),
        "columns": Differs("the format is found among all columns. dataset.ignore_columns leaves some out"),
        "fraction": Lacks("mix that is cut to its scarcest part, but dataset.weight"),
    }
)


def _recognises(keys: dict[Any, Any]) -> bool:
    return bool(keys.keys() & {"model_name_or_path", "dataset_name"})


def _translate(run: Translation) -> None:
    trainer.set_method(run, _method(run))
    run.has_adapter = run.switch("use_peft")
    run.apply_table()
    if run.has_adapter:
        # Null leaves the choice to peft, which has a list for each family.
        targets = run.names("lora_target_modules")
        one = targets[0] if len(targets) == 1 else None
        run.set("peft.target_modules", one or targets or None, "lora_target_modules")
        run.set_names("peft.modules_to_save", "lora_modules_to_save")
        run.set_names("peft.target_parameters", "lora_target_parameters")
    if run.switch("load_in_4bit"):
        larger_models.use_nf4(run, "load_in_4bit", "load_in_4bit", "bnb_4bit_quant_type", "use_bnb_nested_quant")
    larger_models.translate_fp8(run, "tensorwise")
    larger_models.translate_balance_loss(run, "router_aux_loss_coef")
    if "router_aux_loss_coef" not in run and run.method != "reward":
        run.differs("router_aux_loss_coef", "for a mixture of experts, set it to 0.001 to have TRL's balance loss")
    _translate_loss(run)
    _translate_data(run)
    generations = run.count("num_generations") if run.method == "grpo" else 1
    trainer.translate_batch(run, "per_device_train_batch_size", trainer.data_parallel_ranks(run), generations)
    trainer.translate_length(run, "num_train_epochs")
    trainer.translate_optimizer(run, "optim")
    trainer.translate_schedule(run, "lr_scheduler_type")
    trainer.translate_precision(run)
    trainer.translate_intervals(run)
    trainer.translate_trackers(run)


def _method(run: Translation) -> str:
    """TRL's command names the method, so the file does so only by its name, or by a key that one method has."""
    method = trainer.method_by_name(run, (*_METHODS, *_OTHER_METHODS))
    if method is None:
        fitting = list(_METHODS)
        for key, rule in TABLE.items():
            if key in run and isinstance(rule, To) and rule.only and key != "shuffle_dataset":
                fitting = [name for name in fitting if name in rule.only.split()]
        if run.values.get("loss_type") in _DPO_LOSSES or isinstance(run.values.get("loss_type"), list):
            fitting = [name for name in fitting if name == "dpo"]
        if len(fitting) != 1 and "sft" not in fitting:
            run.refuse("method", f"the file does not say which it is for. Set method= one of {', '.join(_METHODS)}")
        method = fitting[0] if fitting else "sft"
        run.differs("method", f"the file does not name one, and is read as {method}. For another, set method=NAME")
    if method not in _METHODS:
        run.refuse("method", f"TRL's {method} has no equal here. Set method= one of {', '.join(_METHODS)}")
    return method if method in _METHODS else "sft"


def _translate_loss(run: Translation) -> None:
    if run.method == "dpo":
        translate_dpo_loss(run, "loss_type", "loss_weights", "label_smoothing")
    elif run.method == "grpo":
        translate_grpo(run, "", run.names("reward_model_name_or_path"))
    else:
        run.choice("loss_type", same("kto") if run.method == "kto" else same("nll", "chunked_nll"))
    if run.method == "orpo":
        run.differs("method", ORPO_DIFFERS)


def translate_dpo_loss(run: Translation, kinds: str, weights: str, smoothing: str) -> None:
    """TRL takes a weighted list of losses. We have one of them, and the chosen replies' cross-entropy beside it."""
    names = run.names(kinds)
    given = run.get(weights) or [1] * len(names)
    terms = dict(zip(names, given, strict=True)) if isinstance(given, list) and len(given) == len(names) else {}
    if "sft" in terms:
        run.set("method.sft_weight", terms.pop("sft"), kinds, weights)
    if list(terms.values()) != [1] or (loss := next(iter(terms))) not in _DPO_LOSSES:
        run.refuse(kinds, f"meshtune has one of {', '.join(_DPO_LOSSES)} with a weight of 1, and sft beside it")
        return
    run.set("method.loss", loss, kinds)
    if loss in ("sigmoid", "robust") and run.number(smoothing):
        run.set("method.label_smoothing", run.number(smoothing), smoothing)
        if loss == "sigmoid":
            run.differs(smoothing, "it is applied, as TRL did before version 1. Later ones ignore it for sigmoid")


def translate_grpo(run: Translation, section: str, reward_models: list[str]) -> None:
    loss, functions = f"{section}loss_type", f"{section}reward_funcs"
    run.set("method.loss", run.choice(loss, same("dapo", "grpo", "dr_grpo")), loss)
    rewards = [f"trl.rewards.{name}" if name in _OWN_REWARDS else name for name in run.names(functions)]
    run.set("method.rewards", [*reward_models, *rewards], "reward_model_name_or_path", functions)


def _translate_data(run: Translation) -> None:
    run.datasets = run.dataset_list("datasets", _DATASET, translate_files)
    if not run.datasets and "dataset_name" in run:
        run.set("dataset.path", run.get("dataset_name"), "dataset_name")
        if trainer.eval_strategy(run):
            source = {"path": run.final("dataset.path"), "split": run.get("dataset_test_split")}
            run.set("validation_dataset", source, "eval_strategy", "dataset_test_split")
    elif run.datasets:
        trainer.hold_out(run, "test_split_size")
    key = "max_seq_length" if "max_seq_length" in run.values else "max_length"
    is_off = key in run.values and key not in run
    run.set("dataset.max_length", NO_LIMIT if is_off else run.count(key), key)
    if run.method == "sft":
        _translate_labels(run)
    if run.final("dataset.chat_template") is None:
        run.differs(
            "dataset",
            "a prompt that is plain text gets the chat template. To join it to its reply as TRL does, "
            "set dataset.chat_template=none",
        )


def _translate_labels(run: Translation) -> None:
    if run.switch("assistant_only_loss"):
        labels = "replies"
    else:
        labels = "all" if run.get("completion_only_loss") is False else "completion"
    run.set("dataset.train_on", labels, "assistant_only_loss", "completion_only_loss")
    if run.get("dataset_text_field") not in (None, "text"):
        run.set("dataset.text", f"{{{run.get('dataset_text_field')}}}", "dataset_text_field")
    elif not run.overrides.keys() & {"dataset.format", "dataset.text"}:
        run.differs(
            "dataset_text_field",
            "TRL trains a column `text` even beside others such as instruction and output, which meshtune prefers. "
            "For such rows, set dataset.format=text",
        )
    if run.switch("packing"):
        trainer.pack(run, "packing")
    run.differs("max_length", "a longer document is split, where TRL drops its end")


def translate_files(entry: Translation) -> None:
    """`datasets.load_dataset` takes the kind of a local file as its `path`, and the file as `data_files`."""
    if files := entry.names("data_files"):
        if len(files) > 1 or entry.get("path") not in ("json", "csv", "parquet", "text", files[0]):
            entry.refuse("data_files", "meshtune reads one file or glob, or a whole hub dataset. Name the file as path")
        if entry.ours.pop("dataset.split", "train") != "train":
            entry.lack("split", "slice of a local file, but dataset.limit", "train")
        entry.set("dataset.path", files[0], "data_files")


TOOL = Tool("TRL", TABLE, _recognises, _translate)
