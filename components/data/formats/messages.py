"""Turns in any dialect, checked and brought into the one shape that chat templates expect."""

import re
from collections.abc import Iterator
from typing import Any

from meshtune.components.data import dialects
from meshtune.components.data.dialects import first_of
from meshtune.components.data.formats.columns import as_switch, as_text, is_empty
from meshtune.components.data.formats.examples import IMAGE, Chat, ImageSource, Message
from meshtune.components.data.formats.images import source_of
from meshtune.components.data.formats.tool_calls import as_list, parse_call, parse_tools
from meshtune.components.data.reading.rows import BrokenRow, excerpt

_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>\s*", re.DOTALL)
NO_AUDIO_OR_VIDEO = "Audio and video cannot be trained on"


def parse_chat(turns: list[Any], tools: Any = None, context: int = 0) -> Chat:
    """The first `context` turns are not trained, whatever they say."""
    messages: list[Message] = []
    images: list[ImageSource | None] = []
    untrained, notes = set(), set()
    for index, item in enumerate(turns):
        if index >= context and _is_plain(item):  # Nearly every turn is, and needs none of what follows.
            messages.append({"role": item["role"], "content": item["content"]})
            continue
        try:
            for turn in _turns_in(item):
                role, content = _role_and_content(turn)
                flag = _training_flag(turn) if role in ("assistant", "call") else None
                trained = flag is not False and index >= context
                if role not in ("assistant", "call") and _asks_for_training(turn):
                    notes.add("flag a turn that is no reply for training, which only train_on: all does")
                for message in _messages(turn, role, content, images):
                    # Calls that stand one after another are one reply, with no stop between them.
                    goes_on = role == "call" and messages and messages[-1]["role"] == "assistant"
                    if goes_on and trained != (len(messages) - 1 in untrained):
                        message = _joined(messages.pop(), message)
                    if message["role"] == "assistant" and not trained:
                        untrained.add(len(messages))
                    elif _is_silent(message) and not _call_follows(turns, index):
                        raise BrokenRow("the assistant's reply is empty")
                    messages.append(message)
        except BrokenRow as fault:
            raise BrokenRow(f"turn {index + 1}: {fault}") from None
    return Chat(messages, frozenset(untrained), parse_tools(tools), notes=frozenset(notes), images=tuple(images))


def split_reasoning(text: str) -> tuple[str, str] | None:
    """What stands between the `<think>` tags that open `text`, and what follows them."""
    if not text.lstrip().startswith("<think>"):
        return None
    reasoning, closed, rest = text.partition("<think>")[2].partition("</think>")
    return (reasoning.strip(), rest.lstrip()) if closed else None


def _is_plain(turn: Any) -> bool:
    match turn:
        case {"role": "system" | "user" | "assistant", "content": str(text)}:
            return len(turn) == 2 and bool(text.strip())
    return False


def _turns_in(item: Any) -> list[Any]:
    if dialects.role_key(item) is None and dialects.is_exchange(item):
        order = ["system", "user", "call", "tool", "assistant", None]  # Parquet and sorted JSON reorder keys.
        roles = sorted(item, key=lambda role: order.index(dialects.role_of(role)))
        return [{"role": role, "content": item[role]} for role in roles]
    return [item]


def _role_and_content(turn: Any) -> tuple[str, Any]:
    if (key := dialects.role_key(turn)) is None:
        raise BrokenRow(f"a turn must be an object with 'role' and 'content', but this is {excerpt(turn)}")
    if (role := dialects.role_of(turn[key])) is None:
        raise BrokenRow(f"the role {excerpt(turn[key])} is unknown. Use system, user, assistant or tool")
    if media := [name for name in dialects.MEDIA_KEYS if name in turn and not is_empty(turn[name])]:
        fix = "Make each image a part of its content" if media[0] in dialects.IMAGE_COLUMNS else NO_AUDIO_OR_VIDEO
        raise BrokenRow(f"the turn has {media[0]!r}. {fix}")
    content = first_of(turn, dialects.TURN_KEYS[key])
    if role == "call":
        return role, turn if "arguments" in turn or content is None else content
    if role != "assistant" and content is None:
        raise BrokenRow(f"the {role} turn has no 'content'")
    return role, content


def _training_flag(turn: dict[str, Any]) -> bool | None:
    if partial := [key for key in dialects.PARTIAL_TRAINING_KEYS if turn.get(key)]:
        raise BrokenRow(f"{partial[0]!r} trains a part of a reply, but a reply is trained whole or not at all")
    verdicts = [turn["label"]] if isinstance(turn.get("label"), bool) else []
    for key in sorted(turn.keys() & dialects.TRAINING_FLAGS.keys()):
        if turn[key] is not None:
            if (switch := as_switch(turn[key])) is None:
                raise BrokenRow(f"{key!r} must be 0 or 1, but is {excerpt(turn[key])}")
            verdicts.append(switch != dialects.TRAINING_FLAGS[key])
    return all(verdicts) if verdicts else None


def _asks_for_training(turn: dict[str, Any]) -> bool:
    return any(as_switch(turn[key]) for key in turn if dialects.TRAINING_FLAGS.get(key) is False)


def _is_silent(message: Message) -> bool:
    return message["role"] == "assistant" and not message["content"].strip() and "tool_calls" not in message


def _call_follows(turns: list[Any], index: int) -> bool:
    key = dialects.role_key(turns[index + 1]) if index + 1 < len(turns) else None
    return key is not None and dialects.role_of(turns[index + 1][key]) == "call"


def _joined(first: Message, second: Message) -> Message:
    joined = {**first, "tool_calls": first.get("tool_calls", []) + second["tool_calls"]}
    if reasoning := [turn["reasoning_content"] for turn in (first, second) if "reasoning_content" in turn]:
        joined["reasoning_content"] = "\n\n".join(reasoning)
    return joined


def _messages(turn: dict[str, Any], role: str, content: Any, images: list[ImageSource | None]) -> list[Message]:
    """Usually one. Some dialects put the results of tools into the user's next turn. It adds to `images`."""
    found: dict[dialects.Kind, list[Any]] = {"text": [], "reasoning": [], "call": [], "result": []}
    for kind, value in _call_parts(content) if role == "call" else _parts(content, role):
        if kind == "image":
            if role != "user":
                raise BrokenRow(f"only a user's turn can hold an image, but this is the {role}'s")
            images.append(source_of(value))
            kind, value = "text", IMAGE
        if role not in {"text": (role,), "result": ("user", "tool")}.get(kind, ("assistant", "call")):
            raise BrokenRow(f"a {role} turn cannot hold a {kind} part")
        found[kind].append(value)
    results = [_result(result) for result in found["result"]]
    if results and not found["text"]:
        return results
    message: Message = {"role": "assistant" if role == "call" else role, "content": "".join(found["text"])}
    message |= {} if role == "call" and content is turn else _identity(turn)
    if message["role"] == "assistant":
        keyed = next((as_text(turn[key]) for key in dialects.REASONING_KEYS if turn.get(key)), None)
        if reasoning := "\n\n".join(filter(None, found["reasoning"])) or keyed:
            message["reasoning_content"] = reasoning
        listed: Any = next((turn[key] for key in dialects.CALL_KEYS if turn.get(key)), [])
        if calls := [call for given in found["call"] or [listed] for call in as_list(given, "the tool call")]:
            message["tool_calls"] = [parse_call(call) for call in calls]
        elif role == "call":
            raise BrokenRow("the turn holds no tool call")
    return [*results, message]


def _parts(content: Any, role: str) -> Iterator[tuple[dialects.Kind, Any]]:
    parts = [content] if isinstance(content, dict) else content
    if not isinstance(parts, list) or (role == "tool" and not _are_result_parts(parts)):
        yield "text", as_text(content)  # A tool may return any JSON.
        return
    for part in parts:
        if isinstance(part, dict) and _training_flag(part) is False:
            raise BrokenRow("a part of the content is flagged against training, but a reply is trained whole")
        if not (isinstance(part, dict) and part.keys() == {"cachePoint"}):
            yield ("text", part) if isinstance(part, str) else _part(part)


def _name_of(part: Any) -> str | None:
    if not isinstance(part, dict):
        return None
    return str(part["type"]) if "type" in part else next((key for key in dialects.PARTS if key in part), None)


def _part(part: Any) -> tuple[dialects.Kind, Any]:
    name = _name_of(part)
    if name not in dialects.PARTS:
        known = "only text, images, reasoning and tool calls can be trained on, and no audio or video"
        raise BrokenRow(f"{known}, but the content holds {excerpt(part)}")
    kind, keys = dialects.PARTS[name]
    value = part if "type" in part else part[name]
    if not keys:
        return kind, part["value"] if kind == "call" and "value" in part else value
    while isinstance(value, dict):
        value = first_of(value, keys)
    if not isinstance(value, str):
        raise BrokenRow(f"the {name} part {excerpt(part)} has no text")
    return "reasoning" if part.get("thought") is True else kind, value


def _are_result_parts(parts: list[Any]) -> bool:
    def is_part(part: Any) -> bool:
        name = _name_of(part)
        is_media = name in dialects.MEDIA_KEYS and not part.keys().isdisjoint((name, "source"))
        is_result = name in dialects.PARTS and dialects.PARTS[name].kind == "result"
        return is_media or is_result or dialects.is_text_part(part, typed=True)

    return bool(parts) and all(map(is_part, parts))


def _result(result: Any) -> Message:
    if not isinstance(result, dict):
        raise BrokenRow(f"a tool's result must be an object, but is {excerpt(result)}")
    content = first_of(result, dialects.RESULT_KEYS)
    if isinstance(content, list) and isinstance(result.get("content"), list):
        blocks = [as_text(block["json"]) if isinstance(block, dict) and "json" in block else block for block in content]
        parts = list(_parts(blocks, "user"))
        if any(kind == "image" for kind, _ in parts):
            raise BrokenRow("only a user's turn can hold an image, but this is a tool's result")
        content = "".join(as_text(text) for _, text in parts)
    return {"role": "tool", "content": as_text(content), **_identity({"call_id": result.get("id"), **result})}


def _identity(turn: dict[str, Any]) -> Message:
    named = {"name": turn.get("name"), "tool_call_id": first_of(turn, dialects.CALL_ID_KEYS)}
    return {key: as_text(value) for key, value in named.items() if value}


def _call_parts(content: Any) -> Iterator[tuple[dialects.Kind, Any]]:
    """The content of a turn that is a call: JSON, perhaps in `<tool_call>` tags and after reasoning."""
    pieces = [content]
    if isinstance(content, str):
        reasoning, content = split_reasoning(content) or ("", content)
        yield "reasoning", reasoning
        is_tagged = content.lstrip().startswith("<tool_call>") and content.rstrip().endswith("</tool_call>")
        pieces = [piece for piece in _TAGGED_CALL.split(content) if piece.strip()] if is_tagged else [content]
    for piece in pieces:
        yield "call", (isinstance(piece, dict) and first_of(piece, dialects.CALL_KEYS)) or piece
