"""The tools that have a table, and which of them a file is from."""

from typing import Any

from meshtune.components.config.switching import axolotl, llama_factory, llama_factory_v1, trl
from meshtune.components.config.switching.translation import Tool

# LLaMA-Factory's files have TRL's key for the model too, so it is asked first.
TOOLS = (axolotl.TOOL, llama_factory.TOOL, llama_factory_v1.TOOL, trl.TOOL)


def tool_of(keys: dict[Any, Any]) -> Tool | None:
    """None of the tools has these sections. With one, the file is ours, and a key of theirs in it gets a hint."""
    if "defaults" in keys or any(isinstance(keys.get(name), dict) for name in ("model", "dataset")):
        return None
    return next((tool for tool in TOOLS if tool.recognises(keys)), None)
