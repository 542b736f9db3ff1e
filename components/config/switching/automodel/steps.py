"""The steps that rewrite an Automodel config, in their order."""

from collections.abc import Collection
from typing import Any

from meshtune.components.config.switching.account import Account
from meshtune.components.config.switching.automodel import (
    data,
    experts,
    layout,
    model,
    peft,
    quantization,
    training,
    vision,
)
from meshtune.components.config.switching.automodel.dialect import is_unread, read_literal
from meshtune.components.config.switching.automodel.rewrite import Rewrite, target_of
from meshtune.components.config.tree import mapped

_FINE_TUNING = "TrainFinetuneRecipeForNextTokenPrediction"
_DISTILLING = "KnowledgeDistillationRecipeForNextTokenPrediction"
_RECIPES = (_FINE_TUNING, _DISTILLING, vision.RECIPE)


def translate(
    keys: dict[str, Any], written: dict[str, Any], overridden: Collection[str], file_name: str
) -> dict[str, Any]:
    """`keys` are those `written` in the file, with the `overridden` ones set already, in either spelling."""
    account = Account(written, overridden)
    root = Rewrite(mapped(keys, read_literal), "", account)
    has_vision = _translate_recipe(root)
    _whole_sections(root)
    found = experts.identify(root)
    if has_vision:
        vision.translate_vision(root)
    quantized = [_quantization_config(root, name) for name in ("model", "teacher_model")]
    quantization.translate_fp8(root)
    quantization.translate_qat(root)
    model.translate_model(root)
    experts.translate_defaults(root, found)
    peft.translate_peft(root, found)
    model.translate_teacher(root)
    layout.translate_layout(root)
    quantization.translate_quantization(root, *quantized)
    data.translate_data(root)
    training.translate_training(root)
    root.drop_nulls()
    account.settle(f"{file_name} is a NeMo Automodel config", "Automodel")
    return root.values


def _quantization_config(root: Rewrite, name: str) -> Rewrite:
    return Rewrite(root.get(name, {}), name, root.account).take_section("quantization_config")


def _translate_recipe(root: Rewrite) -> bool:
    """Whether it is the one for images. Older files do not name theirs."""
    has_vision = "freeze_config" in root or "processor" in root
    implied = _DISTILLING if "teacher_model" in root else vision.RECIPE if has_vision else _FINE_TUNING
    recipe = str(target_of(root.take("recipe", implied)))
    if not recipe.endswith(_RECIPES):
        root.refuse("recipe", f"meshtune has only {', '.join(_RECIPES)}, and no {recipe}")
    elif recipe.endswith(_DISTILLING) != ("teacher_model" in root):
        root.refuse("recipe", f"{_DISTILLING} and teacher_model each need the other")
    return recipe.endswith(vision.RECIPE)


def _whole_sections(root: Rewrite) -> None:
    root.forbid("neftune", "NEFTune noise", harmless=())
    root.forbid("embedding_row_repair", "repair of embedding rows", harmless=())
    root.skip("nvtx", "prewarm", *filter(is_unread, root.values))
    root.waive("tool_call_eval", "this evaluation is not run")
    root.waive("comet", "nothing is sent to Comet")
