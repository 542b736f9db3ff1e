"""What to say of an unknown key. A guess is made only where it is safe, since a wrong one is worse than none."""

import difflib
from collections.abc import Collection

from meshtune.components.config.switching import axolotl
from meshtune.components.config.switching.rules import Differs, Lacks, Rule, To, Unused
from meshtune.components.config.switching.tools import TOOLS

_OTHER_NAMES = {
    **dict.fromkeys(("model.name", "model.path", "model.id", "model_name"), "model.pretrained_model_name_or_path"),
    **dict.fromkeys(("model.dtype", "model.torch_dtype", "dtype", "torch_dtype"), "precision"),
    **dict.fromkeys(("optimizer.name", "optimizer.type"), "optimizer._target_"),
    **dict.fromkeys(("lr_scheduler.name", "lr_scheduler.type"), "lr_scheduler.lr_decay_style"),
    "optimizer.epsilon": "optimizer.eps",
    "generation.max_length": "generation.max_new_tokens",
    "peft.rank": "peft.dim",
    "lora": "peft",
    **dict.fromkeys(("qlora", "quantization_config"), "quantization"),
    "epochs": "step_scheduler.num_epochs",
}
# For keys of ours into which another tool's value cannot simply be copied.
_HOW = {
    "step_scheduler.global_batch_size": "It is the batch of one device, times the accumulation steps, times the ranks.",
    "precision": "It is bf16, fp32 or auto.",
    "peft": "With that section, an adapter is trained.",
    "wandb": "Each tracker is a section: wandb, tensorboard or mlflow.",
    "model.freeze": "It names what is not trained.",
    "lr_scheduler.min_lr": "It is a rate, and not a share of the peak.",
    "packed_sequence.packed_sequence_size": "It is a number of tokens.",
    "dataset.train_on": "It is replies, last_reply or all.",
    **dict.fromkeys(("dataset.text", "dataset.chosen", "dataset.rejected"), 'It is a template, such as "{column}".'),
    **dict.fromkeys(("quantization.load_in_4bit", "quantization.reference_in_4bit"), "It is a switch."),
}
_PREFIXES = ("lr_", "pp_", "use_", "max_", "num_")


def hint(key: str, siblings: Collection[str], all_keys: Collection[str]) -> str:
    """`siblings` are the names that the key's section has, and `all_keys` are dotted."""
    parent, dot, name = key.rpartition(".")
    if ours := _OTHER_NAMES.get(key) or _OTHER_NAMES.get(name):
        return f"Did you mean '{ours}'?"
    # A plain word such as `name` or `path` means something else in each section.
    is_specific = not parent or "_" in name or name in ("lr", "seed", "precision")
    elsewhere = [other for other in all_keys if is_specific and not other.startswith("validation_dataset.")]
    moved = {other for other in elsewhere if other.rpartition(".")[2] == name}
    rules = _rules(parent, name)
    # At the top, or with an equal in its own section, it is likelier another tool's key than a misplaced one of ours.
    if len(moved) == 1 and not (rules and (not parent or _is_in(parent, rules[0][1]))):
        return f"Did you mean '{moved.pop()}'?"
    for tool, rule in rules:
        match rule:
            case To(ours) if ours:
                how = _HOW.get(ours, "")
                if parent == "validation_dataset" and ours.startswith("dataset."):
                    ours = f"validation_{ours}"
                return f"That is {tool}'s name. Did you mean '{ours}'? {how}".rstrip()
            case Lacks(feature):
                return f"That is {tool}'s key, and meshtune has no {feature}."
            case Differs(how):
                return f"That is {tool}'s key. Remove it: {how}."
            case Unused():
                return f"That is {tool}'s key, and meshtune needs none for it. Remove it."
    near = {parent + dot + sibling for sibling in siblings if _is_slip(name, sibling)}
    near = near or {other for other in elsewhere if _is_slip(name, other.rpartition(".")[2])}
    if near:
        return f"Did you mean {' or '.join(map(repr, sorted(near)))}?"
    return f"Choose from: {', '.join(sorted(siblings))}."


def _rules(parent: str, name: str) -> list[tuple[str, Rule]]:
    """What the tools' tables say of a key of that name. Those that we have a key for come first."""
    found: list[tuple[str, Rule]] = []
    for tool, table in [*((tool.name, tool.table) for tool in reversed(TOOLS)), ("axolotl", axolotl.DATASET)]:
        for key, rule in table.items():
            is_same = key == name and not parent and table is not axolotl.DATASET
            if key.rpartition(".")[2] == name and (is_same or "_" in name or _is_in(parent, rule)):
                found.append((tool, rule))
    return sorted(found, key=lambda entry: (not _is_in(parent, entry[1]), not isinstance(entry[1], To)))


def _is_in(parent: str, rule: Rule) -> bool:
    return isinstance(rule, To) and rule.ours.startswith(f"{parent.partition('.')[0]}.")


def _is_slip(typed: str, name: str) -> bool:
    """Whether it has the same words, but for their spelling. So `min_length` is no slip for `max_length`."""
    if typed.lower().replace("_", "").replace("-", "") == name.replace("_", ""):
        return True
    if any(name == prefix + typed for prefix in _PREFIXES):
        return True
    words = typed.split("_"), name.split("_")
    return len(words[0]) == len(words[1]) and all(
        one[:1] == other[:1] and difflib.SequenceMatcher(None, one, other).ratio() >= 0.75
        for one, other in zip(*words, strict=True)
    )
