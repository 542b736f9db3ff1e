"""Automodel's datasets, data loaders and packing."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from meshtune.components.config.dataset import INHERITED_KEYS, DatasetConfig
from meshtune.components.config.switching.account import NO_LIMIT
from meshtune.components.config.switching.automodel import megatron
from meshtune.components.config.switching.automodel.dialect import PACKAGE
from meshtune.components.config.switching.automodel.rewrite import Rewrite, target_of
from meshtune.components.config.tree import listed

_DESCRIBE = "Describe this image."
_MOCK = "meshtune.components.data.mock.random_rows"
_DATA_FILE = re.compile(r".*\.(jsonl?|ndjson|csv|tsv|txt|parquet|xlsx)(\.gz)?|.*\*.*", re.IGNORECASE)
_LOADERS = ("torchdata.stateful_dataloader.StatefulDataLoader", "torch.utils.data.DataLoader")
_COLLATORS = ("default_collater", "packed_sequence_thd_collater", "neat_packed_collater", "default_collate")


def translate_data(root: Rewrite) -> None:
    packing = root.section("packed_sequence")
    packing.forbid("split_across_pack", "samples that are cut in two to fill a pack")
    packing.forbid("max_packs", "limit on packs (dataset.limit counts rows)", harmless=())
    packing.skip("packing_strategy", "num_proc")
    packing.drop_nulls()

    validation_names = [name for name in root.values if str(name).startswith("validation_dataset") and name in root]
    for name in ("dataset", *validation_names):
        if isinstance(root.get(name), dict):
            is_automodels = "_target_" in root.get(name)
            _translate_dataset(root, name)
            if is_automodels and name != "dataset":
                _inherit_nothing(root.get(name, []))
    if validation_names not in ([], ["validation_dataset"]):
        root.values["validation_dataset"] = [part for name in validation_names for part in listed(root.take(name, []))]
        root.differs("validation_dataset", f"{', '.join(validation_names)} give one loss together")

    loader = root.take_section("dataloader")
    if (shuffle := loader.take("shuffle")) is not None:
        for part in listed(root.get("dataset", [])):
            Rewrite(part, "dataset", root.account).put("shuffle", shuffle, loader.name("shuffle"))
    for keys in (loader, root.take_section("validation_dataloader")):
        _translate_loader(keys)


def _inherit_nothing(sections: Any) -> None:
    """Each of Automodel's datasets is complete in itself. Template options go with the template, which is shared."""
    defaults = DatasetConfig.model_validate({"path": "any"}).model_dump(
        include=set(INHERITED_KEYS) - {"chat_template_kwargs"}
    )
    for keys in listed(sections):
        keys.update(defaults | keys)


def _translate_loader(loader: Rewrite) -> None:
    if loader.get("_target_", _LOADERS[0]) not in _LOADERS:
        loader.refuse("_target_", f"meshtune forms the batches itself, and cannot use {loader.get('_target_')}")
    collator = target_of(loader.get("collate_fn"))
    if collator and str(collator).rpartition(".")[2] not in _COLLATORS:
        loader.refuse("collate_fn", f"meshtune forms the batches itself, and cannot use {collator}")
    loader.waive("drop_last", "a short last batch is used like any other")
    loader.forbid("group_by_length", "batches of like lengths, and no padding for them to save")
    loader.skip("_target_", "collate_fn", "batch_size", "shuffle", "dataloader_type")
    loader.skip("num_workers", "pin_memory", "persistent_workers", "prefetch_factor")
    loader.refuse_the_rest()


def _translate_dataset(root: Rewrite, name: str) -> None:
    data = root.section(name)
    _translate_tokenizer(data, root)
    target = str(data.get("_target_", ""))
    kind = target.rpartition(".")[2]
    if not target:
        return
    if not target.startswith(PACKAGE):
        _own_code(data)
    elif kind == "MegatronPretraining":
        megatron.translate_megatron(root, name)
        return
    elif kind in _DATASETS:
        data.take_target()
        _DATASETS[kind](data, root)
        _translate_common_keys(data)
    else:
        data.refuse("_target_", f"meshtune has no {kind}. Give {name}.path and a format instead (docs/data.md)")
        return
    data.drop_nulls()
    if "max_length" not in data:
        pack_size = root.section("packed_sequence").get("packed_sequence_size")
        data.put("max_length", pack_size or NO_LIMIT, "no limit on length")
    if isinstance(paths := data.get("path"), list):
        root.values[name] = [data.values | {"path": path} for path in paths]


def _translate_tokenizer(data: Rewrite, root: Rewrite) -> None:
    tokenizer, model = data.take_section("tokenizer"), root.section("model")
    name = tokenizer.take("pretrained_model_name_or_path")
    if name is not None and name != model.get("tokenizer", model.get("pretrained_model_name_or_path")):
        if data.path == "dataset":
            model.put("tokenizer", name, tokenizer.name("pretrained_model_name_or_path"))
        else:
            tokenizer.differs("pretrained_model_name_or_path", "validation uses the training data's tokenizer")
    if tokenizer.take("trust_remote_code"):
        model.put("trust_remote_code", True, tokenizer.name("trust_remote_code"))
    for key in ("eos_token", "pad_token"):
        if data.path == "dataset":
            tokenizer.move(key, key, into=model)
        elif tokenizer.take(key, model.get(key)) != model.get(key):
            tokenizer.differs(key, "validation uses the training data's tokenizer")
    tokenizer.forbid("truncation_side", "cutting from the left", harmless=["right"])
    tokenizer.skip("_target_", "use_fast", "padding_side", "cache_dir", "force_hf")
    tokenizer.refuse_the_rest()


def _translate_common_keys(data: Rewrite) -> None:
    for key in ("dataset_name", "path_or_dataset", "path_or_dataset_id"):
        data.move(key, "path")
    for key in ("limit_dataset_samples", "num_samples_limit"):
        data.move(key, "limit")
    if data.take("truncation") in (None, False, "do_not_truncate") and "seq_length" in data:
        data.differs("seq_length", "longer samples are cut to it, and counted")
    data.move("seq_length", "max_length")
    data.skip("padding", "pad_to_max_length", "fp8", "trust_remote_code", "start_of_turn_token")
    # We take slices only of hub datasets, and a single file has no splits.
    is_file = all(_DATA_FILE.fullmatch(path) and not Path(path).is_dir() for path in map(str, listed(data.get("path"))))
    if "shuffle_seed" in data and "[" not in str(data.get("split")):
        data.take("shuffle_seed")
        data.differs("shuffle_seed", "the order of the samples follows seed")
    elif "shuffle_seed" in data and is_file:
        data.refuse("shuffle_seed", f"meshtune draws rows only from a hub dataset. Set {data.path}.shuffle_seed=null")
    if "shuffle_seed" not in data and (first_rows := re.fullmatch(r"(\w+)\[0?:(\d+)\]", str(data.get("split")))):
        data.values["split"] = first_rows[1]
        data.put("limit", int(first_rows[2]), data.name("split"))
    if is_file:
        data.skip("split")


def _word(data: Rewrite, **wording: Any) -> None:
    """Set a dataset's format and prompt, unless the user has asked for another format."""
    if data.get("format", wording["format"]) == wording["format"]:
        for key, value in wording.items():
            data.put(key, value, data.name("_target_"))
    else:
        data.account.give_way(data.name("_target_"), data.name("format"))


def _squad(data: Rewrite, root: Rewrite) -> None:
    if "start_of_turn_token" in data:  # Only the releases that worded a chat this way had the key.
        _word(data, format="squad", system="{context}", prompt="{question}")
    else:
        _word(data, format="squad", prompt="Context: {context} Question: {question} Answer: ")
    if "dataset_name" not in data:
        data.default("path", "rajpurkar/squad")
    data.default("split", "train")


def _hellaswag(data: Rewrite, root: Rewrite) -> None:
    _word(data, format="hellaswag", chat_template="none", join="tokens")
    data.default("split", "train")


def _column_mapped(data: Rewrite, root: Rewrite) -> None:
    mapping = data.take_section("column_mapping")
    context, question, answer = (mapping.take(key) for key in ("context", "question", "answer"))
    mapping.refuse_the_rest()
    if answer is None or (context is None and question is None):
        data.refuse("column_mapping", "needs the column for answer, and that for context, question or both")
    asked = [f"{{{column}}}" for column in (context, question) if column is not None]
    if data.take("use_hf_chat_template", "start_of_turn_token" in data) or data.get("chat_template", "none") != "none":
        wording = dict(zip(("prompt", "system"), reversed(asked), strict=False))
    else:
        wording = {"prompt": " ".join([*asked, ""]), "chat_template": "none"}
    _word(data, format="prompt_completion", completion=f"{{{answer}}}", **wording)
    if not data.take("answer_only_loss_mask", True):
        data.put("train_on", "all", data.name("answer_only_loss_mask"))
    data.default("split", "train")


def _chat(data: Rewrite, root: Rewrite) -> None:
    if data.take("mask_history"):
        data.put("train_on", "last_reply", data.name("mask_history"))
    data.move("skip_invalid_samples", "skip_broken_rows")
    data.forbid("mask_reasoning_content", "masking of a reply's reasoning")
    data.skip("unshifted")


def _from_the_hub(path: str, data: Rewrite, root: Rewrite, **wording: str) -> None:
    if wording:
        _word(data, **{"format": "prompt_completion", **wording})
    if "path_or_dataset" not in data:
        data.default("path", path)
    data.default("split", "train")
    data.skip("pretokenize", "inject_fake_images", "truncate")


def _mock(data: Rewrite, root: Rewrite) -> None:
    """Stands in for all three of Automodel's: sentences, packed blocks, and an iterable of equal rows."""
    length = data.take("seq_len", data.take("block_size"))
    count = data.take("num_sentences", data.take("num_blocks", data.take("num_samples", 10)))
    steps = root.section("step_scheduler")
    sizes = steps.get("max_steps"), steps.get("global_batch_size", 32)
    if isinstance(count, int) and all(isinstance(size, int) for size in sizes) and count > 10_000:
        count = min(count, sizes[0] * sizes[1])  # We store the rows, so we make only those that the run reaches.
    mean, std, longest = data.take("mean_len", 20), data.take("std_len", 6), data.take("max_sentence_len", 64)
    lengths = {"mean_length": length} if length else {"mean_length": mean, "length_std": std, "longest": longest}
    arguments = {"count": count, **lengths, "vocab_size": data.take("vocab_size", 100), "seed": data.take("seed", 0)}
    data.skip("batch_size")
    if "path" not in data:
        data.values.update(_target_=_MOCK, arguments=arguments)
        data.account.changes.append(f"{data.name('_target_')} -> {_MOCK}")


def _mock_blocks(data: Rewrite, root: Rewrite) -> None:
    data.default("block_size", 128)
    _mock(data, root)


def _mock_iterable(data: Rewrite, root: Rewrite) -> None:
    for key, value in (("seq_len", 1024), ("vocab_size", 1024), ("num_samples", 1_000_000)):
        data.default(key, value)
    _mock(data, root)


def _own_code(data: Rewrite) -> None:
    """Automodel hands the target every key. One that we know too is ours only if an override has added it."""
    written = data.account.written.get(data.path)
    added = {key for key in data.values if not isinstance(written, dict) or key not in written}
    ours = {"_target_", "arguments", "shifted_labels"} | (added & DatasetConfig.model_fields.keys())
    arguments = data.section("arguments")
    arguments.values.update({key: data.values.pop(key) for key in list(data.values) if key not in ours})
    data.default("shifted_labels", True)


_DATASETS: dict[str, Callable[[Rewrite, Rewrite], None]] = {
    "make_squad_dataset": _squad,
    "HellaSwag": _hellaswag,
    "ColumnMappedTextInstructionDataset": _column_mapped,
    "ColumnMappedTextInstructionIterableDataset": _column_mapped,
    "ChatDataset": _chat,
    "build_unpacked_dataset": _mock,
    "build_packed_dataset": _mock_blocks,
    "MockIterableDataset": _mock_iterable,
    "make_medpix_dataset": partial(
        _from_the_hub, "medpix-dataset/medpix-dataset", prompt="{question}", completion="{answer}", image="{image_id}"
    ),
    "make_rdr_dataset": partial(
        _from_the_hub, "quintend/rdr-items", prompt=_DESCRIBE, completion="{text}", image="{image}"
    ),
    "make_cord_v2_dataset": partial(
        _from_the_hub, "naver-clova-ix/cord-v2", format="donut", prompt=_DESCRIBE, image="{image}"
    ),
    "make_shopify_product_catalogue_dataset": partial(
        _from_the_hub,
        "Shopify/product-catalogue",
        prompt="What product category does this item belong to?",
        completion="{ground_truth_category}",
        image="{product_image}",
    ),
    "make_tulu3_dataset": partial(_from_the_hub, "allenai/tulu-3-sft-mixture"),
}
