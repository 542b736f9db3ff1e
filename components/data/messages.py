"""OpenAI-style turns, checked and brought into the one shape that chat templates expect."""

from typing import Any

from meshtune.components.data.columns import as_text
from meshtune.components.data.examples import Chat, Message
from meshtune.components.data.rows import BrokenRow, excerpt, parse_json

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "chatgpt"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response"), "tool"),
}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text")


def parse_chat(turns: list[Any], tools: Any = None) -> Chat:
    messages, untrained = [], set()
    for index, turn in enumerate(turns):
        try:
            message = _parse_turn(turn)
            if message["role"] == "assistant" and not _is_trained(turn):
                untrained.add(index)
            elif message["role"] == "assistant" and not message["content"].strip() and "tool_calls" not in message:
                raise BrokenRow("the assistant's reply is empty")
        except BrokenRow as fault:
            raise BrokenRow(f"turn {index + 1}: {fault}") from None
        messages.append(message)
    return Chat(messages, frozenset(untrained), _parse_tools(tools))


def _parse_turn(turn: Any) -> Message:
    if not isinstance(turn, dict) or "role" not in turn:
        raise BrokenRow(f"a turn must be an object with 'role' and 'content', but this is {excerpt(turn)}")
    role = _ROLES.get(str(turn["role"]).strip().lower())
    if role is None:
        raise BrokenRow(f"the role {excerpt(turn['role'])} is unknown. Use system, user, assistant or tool")
    if role != "assistant" and turn.get("content") is None:
        raise BrokenRow(f"the {role} turn has no 'content'")
    message: Message = {"role": role, "content": _parse_content(turn.get("content"), role)}
    message |= {key: as_text(turn[key]) for key in ("name", "tool_call_id") if turn.get(key)}
    if role == "assistant":
        if reasoning := next((turn[key] for key in _REASONING_KEYS if turn.get(key)), None):
            message["reasoning_content"] = as_text(reasoning)
        if calls := turn.get("tool_calls") or turn.get("function_call"):
            message["tool_calls"] = [_parse_call(call) for call in _as_list(calls, "the tool call")]
    return message


def _is_trained(turn: dict[str, Any]) -> bool:
    weight = turn.get("weight")
    if weight not in (None, 0, 1, "0", "1"):
        raise BrokenRow(f"'weight' must be 0 or 1, but is {excerpt(weight)}")
    return weight not in (0, "0")


def _parse_content(content: Any, role: str) -> str:
    parts = [content] if isinstance(content, dict) else content
    if not isinstance(parts, list):
        return as_text(content)
    if role == "tool" and not (parts and all(isinstance(part, dict) and _is_text(part) for part in parts)):
        return as_text(content)  # A tool may return any JSON.
    if other := [part for part in parts if not isinstance(part, str) and not _is_text(part)]:
        raise BrokenRow(f"only text can be trained on, but the content holds {excerpt(other[0])}")
    return "".join(part if isinstance(part, str) else part["text"] for part in parts)


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _TEXT_PARTS and isinstance(part.get("text"), str)


def _parse_call(call: Any) -> dict[str, Any]:
    function = _function_of(call, "a tool call")
    arguments = function.get("arguments", function.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = parse_json(arguments, f"'arguments' of the call to {excerpt(function['name'])}")
    if not isinstance(arguments, dict):
        raise BrokenRow(f"a tool call's 'arguments' must be an object, but are {excerpt(arguments)}")
    identity = {"id": as_text(call["id"])} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _parse_tools(tools: Any) -> list[dict[str, Any]] | None:
    listed = _as_list(tools, "the list of tools") if tools else []
    return [{"type": "function", "function": _function_of(tool, "a tool")} for tool in listed] or None


def _function_of(entry: Any, what: str) -> dict[str, Any]:
    function = entry.get("function", entry) if isinstance(entry, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"].strip():
        raise BrokenRow(f"{what} must be an object with a 'name', but this is {excerpt(entry)}")
    return function


def _as_list(value: Any, what: str) -> list[Any]:
    value = parse_json(value, what) if isinstance(value, str) else value
    return value if isinstance(value, list) else [value]
