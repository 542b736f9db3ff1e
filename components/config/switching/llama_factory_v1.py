"""The files of LLaMA-Factory's second trainer, `v1`, which has other keys and other defaults."""

from typing import Any

from meshtune.components.config.parsing import read, resolve_scalars
from meshtune.components.config.switching import larger_models, llama_factory, trainer
from meshtune.components.config.switching.rules import Differs, Into, Lacks, Table, To, Unused
from meshtune.components.config.switching.translation import Tool, Translation
from meshtune.components.errors import UserError

TABLE = Table(
    trainer.COMMON,
    llama_factory.PREFERENCE,
    {
        "model": To("model.pretrained_model_name_or_path"),
        "model_class": Lacks("other model than a causal language model", ("llm",)),
        "quant_config.name quant_config.quantization_bit": Into("quantization.load_in_4bit"),
        "quant_config.quantization_type": Into("quantization.bnb_4bit_quant_type", "nf4"),
        "quant_config.double_quantization": Into("quantization.bnb_4bit_use_double_quant", True),
        "quant_config.compute_dtype": Into("", "float16"),
        "peft_config.name": Into("peft"),
        "peft_config.r": To("peft.dim", 8),
        "peft_config.lora_alpha": To("peft.alpha", 16),
        "peft_config.lora_dropout": To("peft.dropout", 0.05),
        "peft_config.target_modules": Into("peft.target_modules", "all"),
        "peft_config.modules_to_save": To("peft.modules_to_save"),
        "peft_config.use_rslora": To("peft.use_rslora"),
        "peft_config.use_dora": To("peft.use_dora"),
        "peft_config.freeze_*": Unused(),
        "train_dataset": Into("dataset.path"),
        "eval_dataset": Into("validation_dataset"),
        "custom_chat_template": To("dataset.chat_template"),
        "cutoff_len": To("dataset.max_length", 2048),
        "batching_strategy": Into("packed_sequence.packed_sequence_size", "normal"),
        "global_batch_size": Into(trainer.BATCH),
        "micro_batch_size": Into(trainer.BATCH, 1),
        "num_train_epochs": Into("step_scheduler.num_epochs", 3),
        "learning_rate": Into("optimizer.lr", 1e-4),
        "optim_config.name": Into("optimizer._target_"),
        "optim_config.wd": To("optimizer.weight_decay"),
        "optim_config.momentum": To("optimizer.momentum"),
        "optim_config.nesterov": To("optimizer.nesterov"),
        "optim_config.ns_steps": To("optimizer.ns_steps"),
        "optim_config.adamw_betas optim_config.adamw_eps": Differs("AdamW beside Muon has meshtune's settings"),
        "lr_scheduler_config": Lacks("such key, but lr_scheduler"),
        "bf16": To("precision", "auto", choices={True: "bf16", False: "fp32", "auto": "auto"}),
        "enable_activation_checkpointing": To("distributed.activation_checkpointing", True),
        "save_steps": To("step_scheduler.ckpt_every_steps"),
        "cp_size": To("distributed.cp_size"),
        "dp_size": Into(trainer.BATCH),
        "dist_config.ep_size": To("distributed.ep_size"),
        "dist_config.dcp_path": Lacks("reader for this tool's checkpoints"),
        "dist_config.config_file": trainer.ARGUMENTS["deepspeed"],
        "dist_config.name dist_config.ep_dispatcher dist_config.reshard_* dist_config.offload_*": Unused(),
        "kernel_config init_config flash_attn cp_mode mp_* dist_timeout batching_workers": Unused(),
        "save_epochs save_ckpt_as_hf sample_backend max_new_tokens": Unused(),
    },
)
_ENTRY = Table(
    {
        "path": Into("dataset.path"),
        "split": To("dataset.split"),
        "streaming": To("dataset.streaming"),
        "size": Into("dataset.limit"),
        "weight": Lacks("random draw of rows", (None, 1)),
        "source converter": Unused(),
    }
)


def _recognises(keys: dict[Any, Any]) -> bool:
    return isinstance(keys.get("model"), str) and "train_dataset" in keys


def _translate(run: Translation) -> None:
    method = trainer.method_by_name(run, ("sft", "dpo")) or ("dpo" if "pref_loss" in run else "sft")
    if method not in ("sft", "dpo"):
        run.refuse("method", "a file of LLaMA-Factory's v1 is read as sft or dpo")
    trainer.set_method(run, llama_factory.preference_method(run) if method == "dpo" else "sft", "pref_loss")
    run.has_adapter = bool(run.choice("peft_config.name", {"lora": True}))
    run.apply_table()
    llama_factory.translate_preference(run)
    if run.has_adapter:
        llama_factory.translate_targets(run, "peft_config.target_modules")
    _translate_quantization(run)
    run.datasets = [] if trainer.has_own_data(run) else _datasets(run, "train_dataset")
    if validation := _datasets(run, "eval_dataset"):
        run.ours["validation_dataset"] = validation
    if run.choice("batching_strategy", {"normal": False, "padding_free": False, "dynamic_padding_free": True}):
        trainer.pack(run, "batching_strategy")
        run.differs("batching_strategy", "a step has as many tokens, in packs that are filled in another order")
    _translate_batch(run)
    trainer.translate_length(run, "num_train_epochs")
    run.set("optimizer.lr", run.number("learning_rate"), "learning_rate")
    if run.choice("optim_config.name", {"muon": True}):
        trainer.use_muon(run, "optim_config.name")
    run.set("lr_scheduler.lr_decay_style", "constant")


def _translate_quantization(run: Translation) -> None:
    key, usual_bits = "quant_config.quantization_bit", run.choice("quant_config.name", {"bnb": 4, "auto": None})
    if (bits := run.number(key) or usual_bits) == 4:
        settings = "quant_config.quantization_type", "quant_config.double_quantization"
        larger_models.use_nf4(run, "load_in_4bit", key if key in run else "quant_config.name", *settings)
        if (dtype := run.get("quant_config.compute_dtype")) != "bfloat16" or run.final("precision") == "fp32":
            run.differs(
                "quant_config.compute_dtype", f"4-bit layers compute in the run's precision, and not in {dtype}"
            )
    elif bits:
        run.lack("quant_config", f"{bits}-bit weights, but NF4")


def _translate_batch(run: Translation) -> None:
    if "global_batch_size" in run:
        run.set(trainer.BATCH, run.count("global_batch_size"), "global_batch_size")
        return
    ranks = run.count("dp_size") or trainer.data_parallel_ranks(run, per_replica=run.count("cp_size") or 1)
    run.set(trainer.BATCH, run.count("micro_batch_size") * ranks, "micro_batch_size")


def _datasets(run: Translation, key: str) -> list[dict[str, Any]]:
    """The value is a file of rows, a hub id, or a YAML file that lists datasets."""
    if key not in run:
        return []
    if not (path := str(run.get(key))).endswith(".yaml"):
        return [{"path": str(llama_factory.found(run, path))}]
    if not isinstance(entries := resolve_scalars(read(llama_factory.found(run, path)), lambda *_: False), dict):
        raise UserError(f"{key}: {path} should have a section for each dataset.")
    return [run.dataset(f"{path}: {name}", keys, _ENTRY, _translate_entry) for name, keys in entries.items()]


def _translate_entry(entry: Translation) -> None:
    entry.set("dataset.path", str(llama_factory.found(entry, str(entry.get("path")))), "path")
    if "size" in entry:
        entry.set("dataset.limit", entry.count("size"), "size")
        entry.differs("size", "the first rows are taken, and not a random draw")


TOOL = Tool("LLaMA-Factory", TABLE, _recognises, _translate)
