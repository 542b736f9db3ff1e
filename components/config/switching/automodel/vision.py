"""What only Automodel's recipe for vision-language models has: a processor, `freeze_config`, and its own packing."""

import re

from meshtune.components.config.switching.automodel.rewrite import Rewrite, target_of

RECIPE = "FinetuneRecipeForVLM"
# Automodel freezes every module that has one of these in its name.
_TOWER, _LANGUAGE_MODEL = ("vision", "visual", "image_encoder"), ("language", "text", "llm")
_BEYOND_TEXT = re.compile("vision|visual|image|audio|sound|projector|merge|mlp1")
_ANYWHERE = re.compile(r"\*([\w.]+)\*")
_TEXT_DATASET = ".make_tulu3_dataset"
_COLLATORS = ("default", "qwen2_5", "qwen3_omni", "llava_onevision", "kimi_vl", "kimi_k25_vl", "nemotron_omni")
_NO_PREFIX = "no empty thought is put before a reply, unless the chat template writes one"
_MTP_KEYS = ("mtp_num_hidden_layers", "num_mtp_modules", "num_nextn_predict_layers")


def translate_vision(root: Rewrite) -> None:
    """Call it before the sections that it rewrites to the other recipe's keys are translated."""
    model = root.section("model")
    _translate_text_config(model)
    _translate_processor(root.take_section("processor"), model)
    _translate_freezing(root, model)
    _translate_packing(root)
    for loader, dataset in (("dataloader", "dataset"), ("validation_dataloader", "validation_dataset")):
        if loader in root:
            _translate_collator(root.section(loader), root, dataset)


def _translate_text_config(model: Rewrite) -> None:
    text = model.take_section("text_config")
    for key in _MTP_KEYS:
        text.forbid(key, "multi-token prediction", harmless=[0])
    text.skip("use_cache", "output_hidden_states", "cp_full_attn_backend", "mtp_expert_hf_layout")
    for key in list(text.values):
        text.move(key, key, into=model.section("overrides").section("text_config"))


def _translate_processor(processor: Rewrite, model: Rewrite) -> None:
    name, target = "pretrained_model_name_or_path", processor.take_target()
    if target and not target.startswith("transformers."):
        processor.differs("_target_", "the processor is the one that transformers loads for the model")
    if processor.take(name, model.get(name)) != model.get(name) and not model.is_overridden(name):
        processor.differs(name, "the processor is the model's own")
    if processor.take("trust_remote_code"):
        model.put("trust_remote_code", True, processor.name("trust_remote_code"))
    processor.skip("padding_side", "use_fast", "cache_dir", "video_processor")
    for key in [key for key in processor.values if key in processor]:
        processor.move(key, key, into=model.section("processor"))


def _translate_freezing(root: Rewrite, model: Rewrite) -> None:
    """A pattern that matches nothing is refused, so all words make one. For text, a model may have no tower."""
    has_section, keys = "freeze_config" in root, root.take_section("freeze_config")
    is_tower_frozen = keys.take("freeze_vision_tower", has_section)
    words = [*_TOWER] if is_tower_frozen else []
    words += _LANGUAGE_MODEL if keys.take("freeze_language_model") else ()
    words += _excluded_words(root)
    # Automodel does not read the first. The others freeze what no image and no text reaches.
    keys.skip("freeze_embeddings", "freeze_audio_tower", "freeze_video_embedder")
    keys.refuse_the_rest()
    if str(target_of(root.get("dataset"))).endswith(_TEXT_DATASET):
        words = [word for word in words if not _BEYOND_TEXT.search(word)]
    elif not is_tower_frozen and all(re.search("audio|sound", word) for word in words):
        words = []
    if words or not is_tower_frozen:
        model.put("freeze", ["|".join(map(re.escape, dict.fromkeys(words)))] if words else [], "freeze_config")
    else:
        root.account.changes.append("freeze_config: text never reaches the tower, so it is not trained")


def _excluded_words(root: Rewrite) -> list[str]:
    """peft excludes by the end of a name. An adapter that is frozen stays zero, which comes to the same."""
    patterns = root.section("peft").get("exclude_modules") if "peft" in root else None
    if not isinstance(patterns, list):
        return []
    words = [found[1] for pattern in patterns if (found := _ANYWHERE.fullmatch(str(pattern)))]
    patterns[:] = [pattern for pattern in patterns if not _ANYWHERE.fullmatch(str(pattern))]
    if words:
        root.account.changes.append(f"peft.exclude_modules: no adapter is trained in {', '.join(words)}")
    return [word for word in words if word != "lm_head"]


def _translate_packing(root: Rewrite) -> None:
    packing = root.section("packed_sequence")
    packing.move("pack_size", "packed_sequence_size")
    _move_length(packing, root, "dataset")
    packing.waive("drop_long_samples", "longer samples are cut, and counted")
    if packing.take("packing_ratio", 1) != 1:
        packing.differs("packing_ratio", "lengths are exact, so packs are filled to their end and hold more samples")
    if str(packing.get("post_tokenize_hook_fn")).endswith(".gemma4_inject_thinking_prefix"):
        packing.take("post_tokenize_hook_fn")
        packing.differs("post_tokenize_hook_fn", _NO_PREFIX)
    packing.forbid("post_tokenize_hook_fn", "hook on a sample's tokens", harmless=())
    packing.skip("pretokenize", "attn_implementation", "packing_format", "collate_max_length", "balance_media_tokens")


def _translate_collator(loader: Rewrite, root: Rewrite, dataset: str) -> None:
    """These call the model's processor, as we do. Any other stays, and is refused with the loader."""
    written = loader.get("collate_fn")
    kind = str(target_of(written)).rpartition(".")[2].removesuffix("_collate_fn")
    if kind not in (*_COLLATORS, "gemma4_prefix"):
        return
    loader.values["collate_fn"] = written if isinstance(written, dict) else {"_target_": written}
    collator = loader.take_section("collate_fn")
    if kind == "gemma4_prefix":
        collator.differs("_target_", _NO_PREFIX)
    _move_length(collator, root, dataset)
    collator.waive("drop_overlong", "longer samples are cut, and counted")
    collator.skip("_target_")
    collator.refuse_the_rest()


def _move_length(keys: Rewrite, root: Rewrite, dataset: str) -> None:
    if isinstance(root.get(dataset), dict):
        keys.move("max_length", "max_length", into=root.section(dataset))
    keys.skip("max_length")
