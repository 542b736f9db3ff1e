"""The steps for 4-bit weights, FP8 and experts, which the tools spell in like ways."""

from meshtune.components.config.switching.families import PEFT_ADAPTS_EXPERTS, family_of
from meshtune.components.config.switching.translation import Translation

EIGHT_BITS = "8-bit weights, but NF4"
OTHER_FORMAT = "such quantized weights, but NF4"


def family(run: Translation) -> str:
    return family_of(run.final("model.pretrained_model_name_or_path") or run.final("model.config"))


def use_nf4(run: Translation, ours: str, source: str, kind: str, double: str) -> None:
    """`ours` says which model is quantized. `kind` and `double` are the tool's keys, and have its defaults."""
    if run.get(kind) != "nf4":
        run.lack(kind, f"{run.get(kind)} weights", "nf4")
    run.set(f"quantization.{ours}", True, source)
    if "quantization.experts" not in run.ours:
        run.ours.setdefault("quantization.load_in_4bit", False)
        run.set("quantization.bnb_4bit_use_double_quant", run.switch(double), double)
        run.set("quantization.experts", False)  # bitsandbytes replaces only linear layers.


def translate_fp8(run: Translation, recipe: str) -> None:
    if run.switch("fp8"):
        run.set("fp8.enabled", True, "fp8")
        run.set("fp8.recipe_name", recipe)


def translate_balance_loss(run: Translation, key: str) -> None:
    if coefficient := run.number(key):
        run.set("model.overrides", {"output_router_logits": True, "router_aux_loss_coef": coefficient}, key)


def check_all_linear(run: Translation, key: str) -> None:
    """For a tool that lists the model's linear layers itself, and does not leave that to peft."""
    if run.final("peft.target_modules") == "all-linear" and PEFT_ADAPTS_EXPERTS.search(family(run)):
        run.differs(
            key,
            "for this family, peft's all-linear also adapts the routers and fused experts, which the tool may leave "
            "out. To choose, list the layers in peft.target_modules",
        )
