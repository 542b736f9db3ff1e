"""Automodel's `peft` section."""

import re
from fnmatch import fnmatchcase

from meshtune.components.config.switching.automodel.experts import Model
from meshtune.components.config.switching.automodel.rewrite import Rewrite
from meshtune.components.config.switching.families import PEFT_ADAPTS_EXPERTS

_EXPERTS = tuple(f"model.layers.1.{block}.experts" for block in ("mlp", "moe", "mixer"))
_BEYOND_TEXT = re.compile(r"\.?\*\.?(vision_tower|vision_model|visual|audio_tower|multi_modal_projector)\.?\*")
_DEEPSEEK_V4_NAMES = {"wq_a": "q_a_proj", "wq_b": "q_b_proj", "wkv": "kv_proj", "wo_a": "o_a_proj", "wo_b": "o_b_proj"}


def translate_peft(root: Rewrite, model: Model) -> None:
    if "peft" not in root:
        return
    peft = root.section("peft")
    if (target := peft.take_target()) and not target.endswith(".PeftConfig"):
        peft.refuse("_target_", f"meshtune has LoRA and DoRA, and no {target}")
    peft.drop_nulls()
    peft.default("dim", 8)
    peft.skip("use_triton", "use_memory_efficient_lora", "lora_dtype")
    if peft.take("dropout_position") != "pre" and peft.get("dropout"):
        peft.differs("dropout", "it acts on an adapter's input, as in peft, and not on its output")
    if peft.take("lora_A_init") == "xavier":
        peft.differs("lora_A_init", "the random factor is drawn as in peft (Kaiming)")

    _translate_modules(peft, model)
    if model.is_a(PEFT_ADAPTS_EXPERTS) and _reaches_experts(peft.get("target_modules")):
        peft.differs(
            "target_modules",
            "for this family, peft takes them to mean the fused experts too, and may double gate_up_proj's rank. "
            "all-linear also takes the router. To adapt only what Automodel does, list the layers with their "
            "parents, as in self_attn.q_proj",
        )


def _translate_modules(peft: Rewrite, model: Model) -> None:
    """Automodel matches whole names against wildcards. We take ends of names, or a regular expression."""
    targets, excluded = _patterns(peft, "target_modules", model), _patterns(peft, "exclude_modules", model)
    match_all = peft.take("match_all_linear") and not peft.is_overridden("target_modules")
    is_all = match_all or targets in (["*"], ["all-linear"]) or (excluded and not targets)
    layers = [pattern for pattern in targets if not re.search(r"(^|[.*])experts$", pattern)]
    if not match_all:
        _translate_experts(peft, model, targets, are_named=layers != targets)
    modules: str | list[str | None]
    if is_all:
        modules, meaning = "all-linear", "every linear layer but the output head"
    elif targets and all(map(_ending, layers)):
        modules, meaning = list(map(_ending, layers)), "the ends of names"
    else:
        modules = "|".join(re.sub(r"(?<!\.)\*", ".*", pattern) for pattern in layers or ["*_proj"])
        meaning = "a regular expression"
    peft.values["target_modules"] = modules
    source = "peft.match_all_linear -> " if match_all else ""
    peft.account.changes.append(f"{source}peft.target_modules: {modules} ({meaning})")

    if towers := list(filter(_BEYOND_TEXT.fullmatch, excluded)):
        peft.account.changes.append(f"peft.exclude_modules: text never reaches {', '.join(towers)}, so none is trained")
    endings = [_ending(pattern) for pattern in excluded if pattern not in towers]
    if not all(endings):
        peft.refuse(
            "exclude_modules", "meshtune excludes by the end of a name, as in *.out_proj. Or use target_modules"
        )
    elif endings:
        peft.values["exclude_modules"] = endings


def _translate_experts(peft: Rewrite, model: Model, targets: list[str], are_named: bool) -> None:
    """To Automodel the experts of a layer are one module, and to peft they are two weights."""
    are_matched = model.is_own and any(
        fnmatchcase(name, pattern.replace(".*", "*")) for name in _EXPERTS for pattern in targets
    )
    if are_named or (are_matched and model.has_experts):
        first = "experts.up_proj" if model.is_a("nemotron") else "experts.gate_up_proj"
        peft.put("target_parameters", [first, "experts.down_proj"], peft.name("target_modules"))
    elif are_matched and "target_parameters" not in peft:
        peft.differs(
            "target_modules",
            "if the model has experts, Automodel adapts them too. "
            "For that, set peft.target_parameters=[experts.gate_up_proj,experts.down_proj]",
        )


def _reaches_experts(modules: str | list[str]) -> bool:
    names = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3", "gate")
    if isinstance(modules, list):
        return any(name in modules for name in names)
    try:
        return modules == "all-linear" or any(re.fullmatch(modules, f"{_EXPERTS[0]}.{name}") for name in names)
    except (re.error, OverflowError, RecursionError):
        return False  # The schema refuses it.


def _patterns(peft: Rewrite, key: str, model: Model) -> list[str]:
    value = peft.take(key, [])
    if isinstance(value, list):
        patterns = list(map(str, value))
    else:
        patterns = str(value).split(",") if re.fullmatch(r"[\w,]+", str(value)) else [str(value)]
    if model.is_a("deepseek-?v4"):  # Automodel keeps the checkpoint's names, and transformers does not.
        return [re.sub(r"\w+$", lambda name: _DEEPSEEK_V4_NAMES.get(name[0], name[0]), one) for one in patterns]
    return patterns


def _ending(pattern: str) -> str | None:
    """The end of a name that a wildcard pattern asks for, if that is all it does."""
    match = re.fullmatch(r"(?:\*\.)?(\w[\w.]*)", pattern)
    return match[1] if match else None
