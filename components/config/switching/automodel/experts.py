"""What Automodel's own mixtures of experts do although no key asks for it."""

import re
from typing import NamedTuple

from meshtune.components.config.switching.automodel.rewrite import Rewrite
from meshtune.components.config.switching.families import family_of
from meshtune.components.config.tree import as_section

_BIAS_RATE = 0.001
_BALANCES_BIAS = r"deepseek-?(v3|v4|r1)(?!.*(distill|qwen))|moonlight|kimi-k2|glm-(5|moe-dsa)|mistral(4|-small-4)"
_HAS_BALANCE_LOSS = r"qwen3.*(moe|next|-a\d+b)|gpt-oss|ernie.*(moe|-a\d+b)|laguna"
# Automodel gives GLM-4 and MiniMax a rate too, but they lack the method by which its recipe would apply it.
_HAS_NEITHER = (
    r"glm4-moe|glm-4\.[5-9]|minimax-m|^ling-|bailing-moe|nemotron-3.*-a\d+b|^hy(3|-v3|-mt2.*-a\d+b)|kimi-(linear|k3)"
    r"|mimo-v2|step-?3[.p]5"
)
_PREDICTS_MORE_TOKENS = r"deepseek-?v4|nemotron-(3-(super|ultra)|3\.5|h$)"


class Model(NamedTuple):
    family: str
    is_own: bool
    """Whether Automodel would prefer a class of its own to that of transformers."""
    has_experts: bool
    may_predict_more: bool

    def is_a(self, pattern: str | re.Pattern[str]) -> bool:
        return re.search(pattern, self.family) is not None


def identify(root: Rewrite) -> Model:
    """Call it before the model's section is translated."""
    model = as_section(root.get("model"))
    config = as_section(model.get("config"))
    name = next(filter(None, (keys.get("pretrained_model_name_or_path") for keys in (model, config))), None)
    # A config class is named after its type, as in Qwen3MoeConfig.
    kind = re.sub(r"(?<=[a-z\d])(?=[A-Z])", "-", str(config.get("_target_")).rpartition(".")[2])
    family = family_of(name or ({"model_type": config.get("model_type", kind)} if config else model.get("config")))
    layouts = (root.get("distributed"), root.account.written.get("distributed"))
    sizes = [as_section(keys).get("ep_size") for keys in layouts]
    has_experts = any(isinstance(size, int) and size > 1 for size in sizes) or any(
        re.search(pattern, family) for pattern in (_BALANCES_BIAS, _HAS_BALANCE_LOSS, _HAS_NEITHER)
    )
    is_quantized = "quantization" in root or model.get("quantization_config") is not None
    keys = model | config
    is_off = 0 in (keys.get("num_nextn_predict_layers"), keys.get("mtp_loss_scaling_factor"))
    return Model(family, not (model.get("force_hf") or is_quantized), has_experts, not is_off)


def translate_defaults(root: Rewrite, found: Model) -> None:
    if "model" not in root or not found.is_own:
        return
    model = root.section("model")
    if found.may_predict_more and found.is_a(_PREDICTS_MORE_TOKENS):
        model.differs(
            "num_nextn_predict_layers",
            "if the model's config has such layers, Automodel trains them too. meshtune trains the next token alone",
        )
    if found.is_a(_HAS_BALANCE_LOSS):
        if "output_router_logits" not in as_section(model.get("overrides")):
            model.differs(
                "overrides.output_router_logits",
                "Automodel adds a balance loss for each layer, weighted by the config's router_aux_loss_coef. "
                "Set this to true for transformers' balance loss, which is one for all layers",
            )
    elif "router_bias_rate" in model:
        return
    elif found.is_a(_BALANCES_BIAS) and "peft" in root:
        model.differs(
            "router_bias_rate", "the routing biases stay as they are, where Automodel moves them under LoRA too"
        )
    elif found.is_a(_BALANCES_BIAS):
        model.default("router_bias_rate", _BIAS_RATE)
    elif found.has_experts and not found.is_a(_HAS_NEITHER):
        model.differs(
            "router_bias_rate",
            f"the family of {found.family:.200} is not known. If Automodel balances its experts, set this to "
            f"{_BIAS_RATE} or model.overrides.output_router_logits to true (docs/automodel.md)",
        )
