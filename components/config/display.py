"""A config as dotted keys, to compare, show in a report or send to a tracker."""

import json
import re
from collections.abc import Iterator
from typing import Any


def flattened(config: dict[str, Any]) -> dict[str, str]:
    """Values as one would type them in an override."""
    return {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        for key, value in leaves(without_passwords(config))
    }


def without_passwords(node: Any) -> Any:
    """A URL may hold a password or a token, and reports and trackers are there to be shared."""
    if isinstance(node, dict):
        return {key: without_passwords(value) for key, value in node.items()}
    if isinstance(node, list):
        return [without_passwords(item) for item in node]
    return re.sub(r"(?<=://)[^/\s]+@", "***@", node) if isinstance(node, str) else node


def leaves(node: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    is_list_of_sections = isinstance(node, list) and all(isinstance(item, dict) for item in node)
    if node and (isinstance(node, dict) or is_list_of_sections):
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            yield from leaves(value, f"{path}.{key}" if path else str(key))
    else:
        yield path, node
