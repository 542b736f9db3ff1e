"""How tools and APIs spell the pieces of a chat. To read another dialect, add its words here."""

from typing import Any, Literal, NamedTuple

# The key that holds a turn's role, and the keys that may then hold what is said.
TURN_KEYS = {
    "from": ("value", "content", "text"),  # ShareGPT
    "role": ("content", "parts", "value", "text", "message"),  # OpenAI, Anthropic, Bedrock, ms-swift; Gemini; Cohere
    **dict.fromkeys(("speaker", "author", "sender"), ("content", "text", "value", "message")),
    "type": ("content", "output", "arguments"),  # LangChain, and OpenAI's Responses
}
# `call` is an assistant's turn that holds nothing but tool calls.
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "chatgpt", "chatbot", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response", "tool_result"), "tool"),
    **dict.fromkeys(("function_response", "function_call_output"), "tool"),
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
CALL_KEYS = ("tool_calls", "function_call")
ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
CALL_ID_KEYS = ("tool_call_id", "tool_use_id", "toolUseId", "call_id")
RESULT_KEYS = ("content", "response", "output", "value")

# Flags on a turn, each with the value that makes a reply context only.
TRAINING_FLAGS = {
    **dict.fromkeys(("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), False),
    **dict.fromkeys(("train", "training", "trainable", "train_on", "learn", "compute_loss", "has_loss"), False),
    **dict.fromkeys(("mask", "masked", "mask_loss", "no_loss", "ignore_loss"), True),
}
PARTIAL_TRAINING_KEYS = ("train_detail", "training_detail")
MEDIA_KEYS = tuple(
    medium + ending for medium in ("image", "video", "audio") for ending in ("", "s", "_url", "_path", "_file")
)
IMAGE_COLUMNS = tuple(key for key in MEDIA_KEYS if key.startswith("image"))
# Where a part or a cell has its image, at any depth. `datasets` keeps a file's old path beside its bytes.
IMAGE_SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path", "image_path", "source", "value")
BASE64_KEYS = ("base64", "data")

# A row's columns beside its turns.
SYSTEM_COLUMNS = ("system", "systemInstruction", "system_instruction", "system_prompt")
TOOL_COLUMNS = ("tools", "functions", "toolConfig")
# What may stand around a tool or a list of them, and the names of a tool's JSON schema.
TOOL_WRAPPERS = ("tools", "functionDeclarations", "function_declarations", "toolSpec")
SCHEMA_KEYS = ("input_schema", "inputSchema", "parametersJsonSchema")

Kind = Literal["text", "reasoning", "call", "result", "image"]


class Part(NamedTuple):
    kind: Kind
    keys: tuple[str, ...] = ()
    """Where its text is, at any depth."""


_TEXT = Part("text", ("text", "value"))
_REASONING = Part("reasoning", ("thinking", "reasoning", "reasoningText", "text", "value"))
# A part of a turn's content names itself by its `type`, or else by the key that it stands under.
PARTS = {
    **dict.fromkeys(("text", "input_text", "output_text"), _TEXT),
    **dict.fromkeys(("thinking", "reasoning", "reasoningContent"), _REASONING),
    **dict.fromkeys(("tool_use", "tool_call", "toolUse", "functionCall", "function_call"), Part("call")),
    **dict.fromkeys(("tool_result", "toolResult", "functionResponse", "function_response"), Part("result")),
    **dict.fromkeys(("image", "image_url", "input_image"), Part("image")),
}


def first_of(mapping: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((mapping[key] for key in keys if mapping.get(key) is not None), None)


def role_key(turn: Any) -> str | None:
    return next((key for key in TURN_KEYS if turn.get(key) is not None), None) if isinstance(turn, dict) else None


def role_of(word: Any) -> str | None:
    return ROLES.get(word.strip().lower()) if isinstance(word, str) else None


def is_exchange(item: Any) -> bool:
    """Whether `item` holds several turns under their roles, as in {"human": ..., "assistant": ...}."""
    return isinstance(item, dict) and {"user", "assistant"} <= set(map(role_of, item)) <= set(ROLES.values())


def is_turn(item: Any) -> bool:
    if (key := role_key(item)) is None:
        return is_exchange(item)
    return role_of(item[key]) is not None and any(name in item for name in (*TURN_KEYS[key], *CALL_KEYS))


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_turn, value[:3]))


def is_bare_turn(item: Any) -> bool:
    """A turn with no other column, such as the id of its chat, that would make it the row of a table."""
    known = {*TURN_KEYS, *(key for keys in TURN_KEYS.values() for key in keys), *TRAINING_FLAGS, *MEDIA_KEYS}
    known |= {*CALL_KEYS, *REASONING_KEYS, *CALL_ID_KEYS, "name"}
    return is_turn(item) and role_key(item) is not None and item.keys() <= known


def is_text_part(part: Any, *, typed: bool) -> bool:
    """Strict, because a row's cell or a tool's result may be any JSON that happens to have a key `text`."""
    if not isinstance(part, dict) or not isinstance(first_of(part, _TEXT.keys), str):
        return False
    return PARTS.get(str(part["type"])) == _TEXT if "type" in part else not typed and part.keys() == {"text"}
