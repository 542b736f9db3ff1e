"""Automodel's `MegatronPretraining` dataset: a blend of .bin and .idx pairs, split by shares."""

import json
from pathlib import Path
from typing import Any

from meshtune.components.config.switching.automodel.rewrite import Rewrite
from meshtune.components.config.tree import listed
from meshtune.components.errors import UserError, first_line

_INDEXING = ("index_mapping_dir", "num_dataset_builder_threads", "mmap_bin_files", "create_attention_mask")
_SET_BY_THE_RECIPE = ("micro_batch_size", "global_batch_size", "trainer_max_steps", "trainer_val_check_interval")
_VALIDATION_SIZES = ("num_val_samples", "num_test_samples", "trainer_limit_val_batches", "trainer_limit_test_batches")


def translate_megatron(root: Rewrite, name: str) -> None:
    data, is_training = root.section(name), name == "dataset"
    data.take_target()
    data.skip(*_INDEXING, *_SET_BY_THE_RECIPE, *_VALIDATION_SIZES)
    data.forbid("object_storage_config", "reader for object storage", harmless=())
    data.forbid("num_train_samples", "limit on samples (step_scheduler.max_steps ends the run)", harmless=())
    if data.take("seed") is not None:
        data.differs("seed", "the order of the samples follows the run's seed")
    data.move("seq_length", "max_length")
    data.put("format", "megatron", data.name("_target_"))

    wanted = data.take("splits_to_build", "train" if is_training else "validation")
    paths = _read_if_json(data.take("path", data.take("paths")), data.name("paths"))
    held_out = _held_out_share(data)
    if isinstance(paths, dict):
        paths, held_out = paths.get(str(wanted), paths.get("valid") if wanted == "validation" else None), 0
    parts = _blend(paths)
    if not parts:
        data.refuse("paths", f"names no data for the split {wanted}")
    data.drop_nulls()

    if is_training:
        _count_in_sequences(root, data)
        if held_out:
            data.put("validation_share", held_out, data.name("split"))
    else:
        trained = listed(root.get("dataset"))
        shared = [part.get("path") for part in trained if isinstance(part, dict) and part.get("validation_share")]
        parts = [{"path": part["path"]} for part in parts if part["path"] not in shared]
        if not parts:
            data.account.changes.append(f"{name} -> the documents that dataset.validation_share holds out")
        elif 0 < held_out < 1:
            data.differs("split", "all documents of these files are validated on")
    sections = [data.values | part for part in parts]
    root.values[name] = sections[0] if len(sections) == 1 else sections or None


def _count_in_sequences(root: Rewrite, data: Rewrite) -> None:
    """Megatron's sample is a full sequence of several documents, and its one epoch lasts for `max_steps`."""
    packing, steps = root.section("packed_sequence"), root.section("step_scheduler")
    if not packing.get("packed_sequence_size") and not packing.is_overridden("packed_sequence_size"):
        packing.take("packed_sequence_size")
        packing.put("packed_sequence_size", data.get("max_length", 2048), data.name("seq_length"))
        data.differs("seq_length", "documents are packed to this length, and do not attend to each other")
    if "max_steps" in steps and not steps.is_overridden("num_epochs"):
        steps.values["num_epochs"] = None
        steps.account.changes.append("step_scheduler.num_epochs: null, as Megatron data repeats until max_steps")


def _held_out_share(data: Rewrite) -> float:
    """All that is not the first of the shares for training, validation and test."""
    split = data.take("split", [900, 50, 50])
    try:
        shares = [float(share) for share in (split if isinstance(split, list) else str(split).split(","))]
        return round(sum(shares[1:]) / sum(shares), 12)
    except (ValueError, TypeError, ZeroDivisionError):
        data.refuse("split", f'should be the shares for training, validation and test, as in "99,1,0", not {split!r}')
        return 0


def _read_if_json(paths: Any, key: str) -> Any:
    if not isinstance(paths, str) or not paths.endswith(".json"):
        return paths
    try:
        return json.loads(Path(paths).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{key}: cannot read the blend in {paths}: {first_line(error)}") from None


def _blend(paths: Any) -> list[dict[str, Any]]:
    """A list is of paths, or of weights and paths in turn."""
    items = listed(paths or [])
    if len(items) % 2 == 0 and all(str(weight).replace(".", "", 1).isdigit() for weight in items[::2]):
        return [{"path": path, "weight": float(weight)} for weight, path in zip(items[::2], items[1::2], strict=True)]
    return [{"path": path} for path in items]
