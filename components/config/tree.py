"""A config as a tree of sections and lists, whose values go by their dotted keys."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def as_section(value: Any) -> dict[str, Any]:
    """For a look at keys that are not validated yet. A value of another shape is left for the schema to refuse."""
    return value if isinstance(value, dict) else {}


def mapped(node: Any, change: Callable[[str, Any], Any], key: str = "") -> Any:
    """A copy in which `change(dotted key, value)` stands for each value that is neither a section nor a list."""
    if isinstance(node, dict):
        return {name: mapped(item, change, f"{key}.{name}".lstrip(".")) for name, item in node.items()}
    if isinstance(node, list):
        return [mapped(item, change, f"{key}.{index}") for index, item in enumerate(node)]
    return change(key, node)


def replaced(node: Any, pattern: str, replacement: str) -> Any:
    """`re.sub` on every text."""
    return mapped(node, lambda _, value: re.sub(pattern, replacement, value) if isinstance(value, str) else value)


def without_passwords(node: Any) -> Any:
    """A URL may hold a password or a token, and reports and trackers are there to be shared."""
    return replaced(node, r"(?<=://)[^/\s]+@", "***@")


def flattened(config: dict[str, Any]) -> dict[str, str]:
    return {key: as_typed(value) for key, value in leaves(without_passwords(config))}


def as_typed(value: Any) -> str:
    """As one would type it in an override."""
    if isinstance(value, tuple):
        return f"[{','.join(map(as_typed, value))}]"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def leaves(node: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    is_list_of_sections = isinstance(node, list) and all(isinstance(item, dict) for item in node)
    if node and (isinstance(node, dict) or is_list_of_sections):
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            yield from leaves(value, f"{path}.{key}" if path else str(key))
    else:
        yield path, node
