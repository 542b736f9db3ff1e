"""An Automodel config to ours. Every key is carried over, noted, or refused by name."""

from collections.abc import Collection
from typing import Any

from meshtune.components.config.account import Account
from meshtune.components.config.automodel import data, experts, layout, model, peft, quantization, training, vision
from meshtune.components.config.automodel.dialect import is_unread, read_literal
from meshtune.components.config.automodel.keys import Keys
from meshtune.components.config.tree import mapped

_RECIPES = (
    "TrainFinetuneRecipeForNextTokenPrediction",
    "KnowledgeDistillationRecipeForNextTokenPrediction",
    vision.RECIPE,
)


def translate(
    keys: dict[str, Any], written: dict[str, Any], overridden: Collection[str], file_name: str
) -> dict[str, Any]:
    """`keys` are those `written` in the file, with the `overridden` ones set already, in either spelling."""
    account = Account(written, overridden)
    root = Keys(mapped(keys, read_literal), "", account)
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


def _quantization_config(root: Keys, name: str) -> Keys:
    return Keys(root.get(name, {}), name, root.account).take_section("quantization_config")


def _translate_recipe(root: Keys) -> bool:
    """Whether it is the one for images. Older files do not name theirs."""
    has_vision = "freeze_config" in root or "processor" in root
    recipe = root.take("recipe", _RECIPES[1 if "teacher_model" in root else 2 if has_vision else 0])
    recipe = str(recipe.get("_target_") if isinstance(recipe, dict) else recipe)
    if not recipe.endswith(_RECIPES):
        root.refuse("recipe", f"meshtune has only {', '.join(_RECIPES)}, and no {recipe}")
    elif recipe.endswith(_RECIPES[1]) != ("teacher_model" in root):
        root.refuse("recipe", f"{_RECIPES[1]} and teacher_model each need the other")
    return recipe.endswith(vision.RECIPE)


def _whole_sections(root: Keys) -> None:
    root.lack("neftune", "NEFTune noise", harmless=())
    root.lack("embedding_row_repair", "repair of embedding rows", harmless=())
    root.skip("nvtx", "prewarm", *filter(is_unread, root.values))
    for name, what in (("tool_call_eval", "this evaluation is not run"), ("comet", "nothing is sent to Comet")):
        if root.take(name):
            root.differs(name, what)
