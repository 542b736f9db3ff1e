"""Tools and calls to them, from any dialect into the spelling of chat templates."""

from collections.abc import Iterator
from typing import Any

from meshtune.components.config.tree import listed
from meshtune.components.data import dialects
from meshtune.components.data.dialects import first_of
from meshtune.components.data.formats.columns import as_text
from meshtune.components.data.reading.rows import BrokenRow, excerpt, parse_cell


def parse_tools(tools: Any) -> list[dict[str, Any]] | None:
    return [{"type": "function", "function": function} for function in _declarations(tools)] or None


def parse_call(call: Any) -> dict[str, Any]:
    function = _function_of(call, "a tool call")
    arguments = first_of(function, dialects.ARGUMENT_KEYS) or {}
    if isinstance(arguments, str):
        arguments = parse_cell(arguments, f"'arguments' of the call to {excerpt(function['name'])}")
    if not isinstance(arguments, dict):
        raise BrokenRow(f"a tool call's 'arguments' must be an object, but are {excerpt(arguments)}")
    identity = {"id": as_text(given)} if (given := first_of(call, (*dialects.CALL_ID_KEYS, "id"))) else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _declarations(tools: Any) -> Iterator[dict[str, Any]]:
    for tool in as_list(tools, "the list of tools") if tools else ():
        if isinstance(tool, dict) and "name" not in tool and (inner := first_of(tool, dialects.TOOL_WRAPPERS)):
            yield from _declarations(inner)
            continue
        function: dict[str, Any] = {}
        for key, value in _function_of(tool, "a tool").items():
            is_schema = key in dialects.SCHEMA_KEYS and isinstance(value, dict)
            function |= {"parameters": value.get("json", value)} if is_schema else {key: value}
        yield function


def _function_of(entry: Any, what: str) -> dict[str, Any]:
    function = entry.get("function", entry) if isinstance(entry, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"].strip():
        raise BrokenRow(f"{what} must be an object with a 'name', but this is {excerpt(entry)}")
    return function


def as_list(value: Any, what: str) -> list[Any]:
    value = parse_cell(value, what) if isinstance(value, str) else value
    return listed(value)
