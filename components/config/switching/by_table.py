"""A file that shares no section with ours, from its overrides through its tool's table and steps to our keys."""

import copy
from pathlib import Path
from typing import Any

from meshtune.components.config import validation
from meshtune.components.config.limits import Budget
from meshtune.components.config.overrides import Overrides, parse_value, set_key
from meshtune.components.config.parsing import resolve_scalars
from meshtune.components.config.schema import Config
from meshtune.components.config.slurm import SlurmConfig
from meshtune.components.config.switching import trainer
from meshtune.components.config.switching.account import Account
from meshtune.components.config.switching.rules import To, Unused
from meshtune.components.config.switching.translation import Tool, Translation
from meshtune.components.config.tree import as_section


def translate(
    tool: Tool, written: dict[Any, Any], pairs: Overrides, file: Path, ranks: int | None
) -> tuple[dict[str, Any], Overrides]:
    """Our keys, and the overrides in our spelling, which are still to be set."""
    keys, ours = copy.deepcopy(written), []
    for key, text in pairs:
        # axolotl's `quantization` is for another command, so an override of that name can only mean ours.
        is_theirs = not isinstance(tool.table.get(key), Unused | None) and not text.startswith("{")
        if is_theirs or key.partition(".")[0] not in Config.model_fields:
            set_key(keys, key, parse_value(key, text))
        else:
            ours.append(("method.name", text) if key == "method" and not text.startswith("{") else (key, text))
    Budget(f"{file}, with its overrides,").count_all(keys)

    def keeps_spelling(key: str, reading: Any) -> bool:
        rule = tool.table.get(key)
        return type(rule) is To and not rule.choices and validation.keeps_spelling(rule.ours, reading)

    theirs = resolve_scalars(keys, keeps_spelling)
    overrides = resolve_scalars({key: parse_value(key, text) for key, text in ours}, validation.keeps_spelling)
    if isinstance(method := overrides.get("method"), dict) and "name" in method:
        overrides["method.name"] = method["name"]
    ranks = _slurm_ranks(overrides) or ranks
    run = Translation(theirs, "", Account(written, overrides), tool.table, file, overrides, ranks)
    tool.translate(run)
    if run.has_adapter:
        run.set("peft.train_unseen_tokens", False)  # The tools train the adapter alone.
    run.list_the_rest()
    result = _nested(run)
    run.account.settle(f"{file.name} is {'an' if tool.name[0] == 'a' else 'a'} {tool.name} config", tool.name)
    return result, _for_each_dataset(ours, result.get("dataset"))


def _slurm_ranks(overrides: dict[str, Any]) -> int | None:
    section, names = as_section(overrides.get("slurm")), ("nodes", "ntasks_per_node", "gpus_per_node")
    sizes = {name: size for name in names if (size := overrides.get(f"slurm.{name}", section.get(name)))}
    slurm = SlurmConfig.model_construct(**sizes)
    are_numbers = isinstance(slurm.nodes, int) and isinstance(slurm.ranks_per_node, int)
    return slurm.nodes * slurm.ranks_per_node if sizes and are_numbers else None


def _nested(run: Translation) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for key, value in run.ours.items():
        set_key(keys, key, value)
    if len(run.datasets) > 1 and trainer.has_own_data(run):
        run.differs("dataset", "the override takes the place of all the file's datasets")
        del run.datasets[1:]
    if datasets := [keys.get("dataset", {}) | entry for entry in run.datasets]:
        keys["dataset"] = datasets if len(datasets) > 1 else datasets[0]
    return keys


def _for_each_dataset(pairs: Overrides, datasets: Any) -> Overrides:
    """The tools have one length and one template for all datasets, so `dataset.max_length=..` means each."""
    result = []
    for key, text in pairs:
        section, _, name = key.partition(".")
        if section == "dataset" and isinstance(datasets, list) and name and not name[0].isdigit():
            result += [(f"dataset.{index}.{name}", text) for index in range(len(datasets))]
        else:
            result.append((key, text))
    return result
