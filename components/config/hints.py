"""What to say of an unknown key. A guess is made only where it is safe, since a wrong one is worse than none."""

import difflib
from collections.abc import Collection, Iterator

from meshtune.components.config.switching import axolotl
from meshtune.components.config.switching.rules import Differs, Lacks, Rule, To, Unused
from meshtune.components.config.switching.tools import TOOLS

_OTHER_NAMES = {
    **dict.fromkeys(("model.name", "model.path", "model.id", "model_name"), "model.pretrained_model_name_or_path"),
    **dict.fromkeys(("model.dtype", "model.torch_dtype", "dtype", "torch_dtype"), "precision"),
    **dict.fromkeys(("optimizer.name", "optimizer.type"), "optimizer._target_"),
    **dict.fromkeys(("lr_scheduler.name", "lr_scheduler.type"), "lr_scheduler.lr_decay_style"),
    "peft.rank": "peft.dim",
    "lora": "peft",
    "epochs": "step_scheduler.num_epochs",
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
    if len(moved := {other for other in elsewhere if other.rpartition(".")[2] == name}) == 1:
        return f"Did you mean '{moved.pop()}'?"
    for tool, rule in _rules(parent, name):
        match rule:
            case To(ours):
                if parent == "validation_dataset" and ours.startswith("dataset."):
                    ours = f"validation_{ours}"
                return f"That is {tool}'s name. Did you mean '{ours}'? {getattr(rule, 'how', '')}".rstrip()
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


def _rules(parent: str, name: str) -> Iterator[tuple[str, Rule]]:
    """What the tools' tables say of a key of that name. Those that we have a key for come first."""
    found = []
    for tool, table in [*((tool.name, tool.table) for tool in reversed(TOOLS)), ("axolotl", axolotl.DATASET)]:
        for key, rule in table.items():
            is_in_section = isinstance(rule, To) and rule.ours.partition(".")[0] == parent.partition(".")[0]
            is_nested = "." in key or table is axolotl.DATASET
            if key.rpartition(".")[2] == name and (is_in_section or "_" in name or not is_nested):
                found.append((not is_in_section, not isinstance(rule, To), is_nested, len(found), tool, rule))
    return ((tool, rule) for *_, tool, rule in sorted(found))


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
