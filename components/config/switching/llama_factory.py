"""The files of `llamafactory-cli train`."""

import json
import math
from functools import partial
from pathlib import Path
from typing import Any

from meshtune.components.config.dataset import literal
from meshtune.components.config.switching import larger_models, trainer
from meshtune.components.config.switching.rules import Differs, Into, Lacks, Rule, Table, To, Unused
from meshtune.components.config.switching.translation import Tool, Translation
from meshtune.components.errors import UserError, first_line, suggest

_STAGES = {"sft": "sft", "pt": "sft", "dpo": "dpo", "kto": "kto", "rm": "reward"}
_LOSSES = {"sigmoid": "dpo", "hinge": "dpo", "ipo": "dpo", "orpo": "orpo", "simpo": "simpo"}
_MARKERS = {"stage", "finetuning_type", "template", "cutoff_len", "dataset", "lora_rank"}

PREFERENCE: dict[str, Rule] = {
    "pref_loss": Into("method.loss", "sigmoid"),
    "pref_beta": To("method.beta", 0.1, "dpo simpo orpo kto"),
    "pref_ftx": Into("method.sft_weight"),
    "simpo_gamma": To("method.gamma", 0.5, "simpo"),
    "dpo_label_smoothing": To("method.label_smoothing", only="dpo"),
    "ld_alpha pref_bco_weight": Lacks("such term"),
}
TABLE = Table(
    trainer.ALL_ARGUMENTS,
    PREFERENCE,
    {
        "stage": Into("method.name", "sft"),
        "learning_rate": Into("optimizer.lr", 5e-5),
        "bf16": Into("precision", False),
        "pure_bf16": Into("precision"),
        "disable_gradient_checkpointing": To(
            "distributed.activation_checkpointing", False, choices={True: False, False: True}
        ),
        "gradient_checkpointing": Unused(),
        "use_muon": Into("optimizer._target_"),
        "early_stopping_steps": To("evaluation.patience"),
        "ref_model": To("method.reference", only="dpo kto"),
        "kto_chosen_weight": To("method.desirable_weight", only="kto"),
        "kto_rejected_weight": To("method.undesirable_weight", only="kto"),
        "ref_model_adapters": Lacks("such key: name the adapter as ref_model"),
        "use_dft_loss use_asft_loss use_eaft_loss": Lacks("such loss", (False,)),
        "use_galore use_apollo use_badam use_adam_mini": Lacks("such optimizer", (False,)),
        "galore_* apollo_* badam_* asft_alpha eaft_alpha": Unused(),
        # The model.
        "add_tokens add_special_tokens": Into("model.new_tokens"),
        "moe_aux_loss_coef": Into("model.overrides"),
        "quantization_bit": Into("quantization.load_in_4bit"),
        "ref_model_quantization_bit": Into("quantization.reference_in_4bit"),
        "quantization_method": Into("", "bnb"),
        "quantization_type": Into("quantization.bnb_4bit_quant_type", "nf4"),
        "double_quantization": Into("quantization.bnb_4bit_use_double_quant", True),
        "kt_weight_path": Lacks(larger_models.OTHER_FORMAT),
        "fp8_backend": Into("", "auto"),
        "rope_scaling shift_attn mixture_of_depths use_llama_pro": Lacks("such change to a model"),
        "train_from_scratch": Into("model.config"),
        "new_special_tokens_config": Lacks("tokens that start from a description"),
        "freeze_language_model": Lacks("such key, but model.freeze", (False,)),
        "export_dir infer_backend": Lacks("such key in a run, but `meshtune export` and `meshtune generate`"),
        "resize_vocab use_fast_tokenizer cache_dir *_hub_token flash_attn use_unsloth* enable_liger_kernel": Unused(),
        "use_v1_kernels use_kt kt_* use_reentrant_gc upcast_* quantization_* print_*": Unused(),
        "freeze_vision_tower freeze_multi_modal_projector": Into("model.freeze", True),
        "media_dir": Into("dataset.image_folder"),
        "image_* video_* audio_*": Unused(),
        # The adapter.
        "finetuning_type": Into("peft", "lora"),
        "adapter_name_or_path": Into("model.pretrained_model_name_or_path"),
        "lora_rank": To("peft.dim", 8),
        "lora_alpha": Into("peft.alpha"),
        "lora_dropout": To("peft.dropout", 0),
        "lora_target": Into("peft.target_modules", "all"),
        "additional_target": Into("peft.modules_to_save"),
        "loraplus_lr_ratio": Into("param_groups"),
        "pissa_init": Lacks("PiSSA", (False,)),
        "create_new_adapter": Lacks("new adapter on an old one, before `meshtune export --merge`", (False,)),
        "freeze_trainable_* freeze_extra_modules pissa_* oft_* loraplus_lr_embedding": Unused(),
        # The data.
        "dataset": Into("dataset.path"),
        "eval_dataset": Into("validation_dataset"),
        "dataset_dir": Into("dataset.path", "data"),
        "template": Into("dataset.chat_template"),
        "cutoff_len": To("dataset.max_length", 2048),
        "max_samples": To("dataset.limit"),
        "val_size": Into("dataset.validation_share"),
        "streaming": To("dataset.streaming"),
        "default_system": Into("dataset.system"),
        "train_on_prompt mask_history": Into("dataset.train_on"),
        "packing neat_packing": Into("packed_sequence.packed_sequence_size"),
        "disable_shuffling": To("dataset.shuffle", choices={True: False, False: True}),
        "enable_thinking": Into("dataset.chat_template_kwargs"),
        "mix_strategy": Lacks("interleaving until a dataset ends, but dataset.weight", ("concat",)),
        "interleave_probs": Lacks("interleaving until a dataset ends, but dataset.weight"),
        "tool_format": Lacks("wording for tools but the chat template's"),
        "tokenized_path": Differs("the data is tokenised afresh, and cached in meshtune's own way"),
        "overwrite_cache preprocessing_* buffer_size data_shared_file_system eval_on_each_dataset": Unused(),
        # The ranks and the logs.
        "ray_num_workers": Into(trainer.BATCH),
        "tensor_model_parallel_size": To("distributed.tp_size"),
        "pipeline_model_parallel_size": To("distributed.pp_size"),
        "context_parallel_size": To("distributed.cp_size"),
        "sequence_parallel": To("distributed.sequence_parallel"),
        "expert_model_parallel_size": To("distributed.ep_size"),
        "use_packed_sequences": Lacks("such key, but packing", (False,)),
        "use_distributed_optimizer overlap_* *_fusion moe_grouped_gemm moe_token_dispatcher_type recompute_*": Unused(),
        "mixed_precision export_hf_on_finish ray_* plot_loss include_effective_tokens_per_second swanlab_*": Unused(),
        "use_swanlab": Differs("nothing is sent there"),
        "compute_accuracy": Differs("it is not computed. evaluation.metrics has token_accuracy"),
    },
)
_ENTRY = Table(
    {
        "hf_hub_url": To("dataset.path"),
        "subset": To("dataset.name"),
        "split": Into("dataset.split"),
        "file_name": Into("dataset.path"),
        "columns.prompt columns.query": Into("dataset.prompt"),
        "columns.response": Into("dataset.completion"),
        "columns.messages columns.system columns.chosen columns.rejected columns.kto_tag": Into("dataset"),
        "columns.tools": Lacks("other column for the tools", ("tools",)),
        "columns.history": Into("dataset"),
        "columns.images": Into("dataset.image"),
        "columns.videos columns.audios": Lacks("training on video or audio"),
        "num_samples": Lacks("random draw of rows, but dataset.limit"),
        "script_url cloud_file_name folder": Lacks("such source"),
        # Each usual spelling of a turn is read anyway, and any other stops the run.
        "formatting ranking tags ms_hub_url om_hub_url file_sha1": Unused(),
    }
)


def _recognises(keys: dict[Any, Any]) -> bool:
    return "model_name_or_path" in keys and bool(keys.keys() & _MARKERS)


def _translate(run: Translation) -> None:
    method = run.choice("stage", _STAGES) or "sft"
    trainer.set_method(run, preference_method(run) if method == "dpo" else method, "stage", "pref_loss")
    if run.get("finetuning_type") == "freeze":
        run.refuse("finetuning_type", "meshtune freezes weights by name. Set finetuning_type=full and model.freeze")
    else:
        run.has_adapter = bool(run.choice("finetuning_type", {"lora": True, "full": False}))
    run.apply_table()
    translate_preference(run)
    _translate_model(run)
    _translate_quantization(run)
    _translate_data(run)
    axes = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")
    per_replica = math.prod(run.count(key) or 1 for key in axes)
    ranks = trainer.data_parallel_ranks(run, run.count("ray_num_workers"), per_replica)
    trainer.translate_batch(run, "per_device_train_batch_size", ranks)
    trainer.translate_length(run, "num_train_epochs")
    trainer.translate_optimizer(run, "optim")
    trainer.translate_lora_plus(run)
    trainer.translate_schedule(run, "lr_scheduler_type")
    if run.switch("pure_bf16"):
        run.set("precision", "bf16", "pure_bf16")
    else:
        trainer.translate_precision(run)
    trainer.translate_intervals(run)
    trainer.translate_trackers(run)


def preference_method(run: Translation) -> str:
    return str(run.choice("pref_loss", _LOSSES) or "dpo")


def translate_preference(run: Translation) -> None:
    if run.method == "dpo":
        run.set("method.loss", run.get("pref_loss"), "pref_loss")
    if run.method == "dpo" and run.number("pref_ftx"):
        run.set("method.sft_weight", run.number("pref_ftx"), "pref_ftx")
        run.differs("pref_ftx", "this cross-entropy is a mean over the batch's tokens, and not over each reply's")
    elif run.method in ("kto", "orpo", "simpo") and run.number("pref_ftx"):
        run.lack("pref_ftx", f"added cross-entropy for {run.method}", 0)


def translate_targets(run: Translation, key: str) -> None:
    targets = run.names(key)
    run.set("peft.target_modules", "all-linear" if targets == ["all"] else targets, key)
    larger_models.check_all_linear(run, key)


def _translate_model(run: Translation) -> None:
    trainer.translate_random_weights(run, "train_from_scratch")
    run.set_names("model.new_tokens", "add_tokens", "add_special_tokens")
    larger_models.translate_balance_loss(run, "moe_aux_loss_coef")
    if run.has_adapter:
        run.set("peft.alpha", run.number("lora_alpha") or 2 * run.count("lora_rank"), "lora_alpha")
        translate_targets(run, "lora_target")
        run.set_names("peft.modules_to_save", "additional_target")
    if adapters := run.names("adapter_name_or_path"):
        if len(adapters) > 1:
            run.refuse(
                "adapter_name_or_path", "meshtune starts from one adapter. Merge the others with `meshtune export`"
            )
        trainer.continue_adapter(run, "adapter_name_or_path", adapters[0])
        if run.method in ("dpo", "kto") and "ref_model" not in run:  # LLaMA-Factory turns the adapter off for it.
            run.set("method.reference", run.ours["model.base_model"], "adapter_name_or_path")


def _translate_quantization(run: Translation) -> None:
    models = {"quantization_bit": "load_in_4bit"}
    if "ref_model" in run and run.method in ("dpo", "kto"):
        models["ref_model_quantization_bit"] = "reference_in_4bit"
    for key, ours in models.items():
        if key not in run:
            continue
        if (method := run.get("quantization_method")) not in ("bnb", "bitsandbytes"):
            run.lack(key, f"weights in {method}, but bitsandbytes' NF4")
        elif (bits := run.number(key)) != 4:
            run.lack(key, f"{bits}-bit weights, but NF4")
        else:
            larger_models.use_nf4(run, ours, key, "quantization_type", "double_quantization")
    larger_models.translate_fp8(run, "rowwise")
    if run.switch("fp8") and run.get("fp8_backend") not in ("auto", "torchao"):
        run.differs("fp8_backend", "torchao's scaling of each row runs instead")


def _translate_data(run: Translation) -> None:
    is_text = run.get("stage") == "pt"
    run.datasets = _datasets(run, "dataset", is_text)
    if validation := _datasets(run, "eval_dataset", is_text):
        limit = {"limit": run.count("max_samples")} if "max_samples" in run else {}
        run.ours["validation_dataset"] = [keys | limit for keys in validation]
    if any("image_folder" in keys for keys in run.datasets):
        _translate_images(run)
    trainer.hold_out(run, "val_size")
    is_packed = run.switch("packing") if "packing" in run else is_text
    if is_packed or run.switch("neat_packing"):
        trainer.pack(run, "neat_packing" if run.switch("neat_packing") else "packing")
        if not run.switch("neat_packing"):
            run.differs("packing", "the samples of a pack do not see each other")
    if is_text:
        return
    if run.get("template") in ("chatml", "alpaca", "empty"):
        run.set("dataset.chat_template", run.get("template").replace("empty", "none"), "template")
        if run.get("template") == "alpaca":
            run.differs("template", trainer.ALPACA_DIFFERS)
        elif run.get("template") == "empty":
            run.differs("template", "a reply ends with EOS, and a blank line follows an Alpaca row's prompt")
    elif run.get("template") in ("default", "vicuna", "fewshot"):
        run.lack("template", f"chat template called {run.get('template')}", "chatml")
    elif "template" in run:
        trainer.use_own_template(run, "template")
    run.differs("cutoff_len", "a longer chat loses its end, where LLaMA-Factory shortens both prompt and reply")
    for key, labels in (("train_on_prompt", "all"), ("mask_history", "last_reply")):
        if run.method == "sft" and run.switch(key):
            run.set("dataset.train_on", labels, key)
    if "default_system" in run:
        run.set("dataset.system", literal(run.get("default_system")), "default_system")
    if "enable_thinking" in run:
        run.set("dataset.chat_template_kwargs", {"enable_thinking": run.switch("enable_thinking")}, "enable_thinking")
        if not run.switch("enable_thinking"):
            run.differs("enable_thinking", "the chat template gets it, but reasoning is not taken out of the replies")


def _translate_images(run: Translation) -> None:
    if not run.switch("freeze_vision_tower"):
        run.set("model.freeze", [], "freeze_vision_tower")
    if run.switch("freeze_multi_modal_projector"):
        run.differs("freeze_multi_modal_projector", "the projector is frozen only if model.freeze names it")
    run.differs("image_max_pixels", "the processor alone resizes images, as model.processor says")


def found(run: Translation, path: str) -> Path:
    """The tool runs in its checkout, so a path that is not here may be in a folder above the file."""
    places = [Path(path), *(folder / path for folder in run.file.resolve().parents)]
    return next((place for place in places if place.exists()), places[0])


def _datasets(run: Translation, key: str, is_text: bool) -> list[dict[str, Any]]:
    """The file has only names, which `dataset_info.json` explains."""
    names, folder = run.names(key), str(run.get("dataset_dir"))
    if not names or (key == "dataset" and trainer.has_own_data(run)):
        return []
    if folder == "ONLINE":
        return [{"path": name} for name in names]
    if folder.startswith("REMOTE:"):
        run.refuse("dataset_dir", "meshtune reads dataset_info.json from a local folder. Download it, and name that")
        return []
    if not (index := found(run, f"{folder}/dataset_info.json")).is_file():
        run.differs("dataset_dir", f"there is no {index}, so each name is taken for that of a file in {folder}")
        return [{"path": f"{folder}/{name}.*"} for name in names]
    try:
        entries = dict(json.loads(index.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{index}: should be a JSON object of datasets: {first_line(error)}") from None
    for name in names:
        if name not in entries:
            raise UserError(f"{key}: {index} has no '{name}'. {suggest(name, entries):.300}")
    step = partial(_translate_entry, run, index, is_text)
    return [run.dataset(f"{index.name}: {name}", entries[name], _ENTRY, step) for name in names]


def _translate_entry(run: Translation, index: Path, is_text: bool, entry: Translation) -> None:
    if "hf_hub_url" in entry:
        entry.set("dataset.split", entry.get("split") or "train", "split")
    elif "file_name" in entry:
        entry.set("dataset.path", str(index.parent / str(entry.get("file_name"))), "file_name")
    else:
        entry.refuse("file_name", "the entry needs this or hf_hub_url")

    def column(key: str, ours: str, usual: tuple[str, ...] = ()) -> None:
        if (name := entry.get(f"columns.{key}")) not in (None, *usual):
            entry.set(f"dataset.{ours}", name if ours == "messages" else f"{{{name}}}", f"columns.{key}")

    if is_text:
        entry.set("dataset.text", f"{{{entry.get('columns.prompt') or 'instruction'}}}", "columns.prompt")
        return
    for key in ("system", "chosen", "rejected"):
        column(key, key, usual=(key,))
    if "columns.system" in entry and "default_system" in run:
        entry.ours.setdefault("dataset.system", None)  # Or the default would take the place of the rows' own.
        entry.differs("columns.system", "a row whose cell is empty does not get default_system")
    if isinstance(tags := entry.get("tags"), dict):
        roles = {"system": "system", "user": "user", "assistant": "assistant", "observation": "tool"}
        trainer.check_roles(entry, "tags", [(tags.get(f"{tag}_tag"), role) for tag, role in roles.items()])
    entry.get("columns.tools")  # The table has checked its name. It is read, so it is not listed as unused.
    column("kto_tag", "label", usual=("label",))
    column("messages", "messages")
    if "columns.images" in entry:
        column("images", "image", usual=("images", "image"))
        folder = found(run, str(run.get("media_dir"))) if "media_dir" in run else index.parent
        entry.set("dataset.image_folder", str(folder), "columns.images")
    if entry.get("formatting") == "sharegpt" and "columns.messages" not in entry:
        entry.set("dataset.messages", "conversations", "formatting")
    prompt, query, reply = (entry.get(f"columns.{key}") for key in ("prompt", "query", "response"))
    is_alpaca = (prompt, query) in ((None, None), ("instruction", "input")) and reply in (None, "output")
    if not is_alpaca:
        asked = "\n".join(f"{{{name}}}" for name in (prompt or "instruction", query) if name)
        entry.set("dataset.prompt", asked, "columns.prompt", "columns.query")
        column("response", "completion")
        if query:
            entry.differs("columns.query", "the line break before it stays where the cell is empty")
    if entry.get("columns.history") not in (None, "history" if is_alpaca else None):
        entry.refuse("columns.history", "meshtune reads a history only beside instruction, input and output")
    # Also where it is empty, or validation data would take the training data's.
    entry.ours["dataset.ignore_columns"] = [] if "columns.history" in entry or not is_alpaca else ["history"]


TOOL = Tool("LLaMA-Factory", TABLE, _recognises, _translate)
