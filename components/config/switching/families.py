"""A model's family, as far as it can be told without the network."""

import json
import re
from contextlib import suppress
from pathlib import Path

PEFT_ADAPTS_EXPERTS = re.compile(
    r"mixtral|minimax|qwen[\d.]*.*(moe|next|-a[\d.]+b)|deepseek-?(v[23]|r1)(?!.*(distill|qwen))|moonlight|kimi-k2"
    r"|glm.*moe|glm-(4\.[5-9]|5)|ernie.*(moe|-a\d+b)|olmoe|hunyuan.*(moe|-a\d+b)|afmoe|trinity"
)
"""For these, peft takes a target that names the layers of an MLP to mean the fused experts too."""


def family_of(model: object) -> str:
    """The `model_type` of a config or a local folder, or else the end of the name. In lower case, with hyphens."""
    if isinstance(model, dict):
        name = model.get("model_type")
    else:
        name = str(model).rstrip("/").rpartition("/")[2]
        with suppress(OSError, ValueError, LookupError, TypeError, RuntimeError):
            name = json.loads((Path(str(model)).expanduser() / "config.json").read_bytes())["model_type"]
    return str(name).lower().replace("_", "-")
