"""YAML text to plain values, within the limits, and without losing how a value was spelled.

YAML reads `1.10` as 1.1, `1:30` as 90 and `off` as false. Whether that was meant depends on the key, and a file's keys
are known only once Hydra has placed it. Until `resolve_scalars`, such a value is therefore the bytes of its spelling,
which is a type that Hydra carries and that no key takes.
"""

import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import yaml

from meshtune.components.config.limits import MOST, Budget
from meshtune.components.config.tree import mapped
from meshtune.components.errors import UserError

_TAG = "tag:yaml.org,2002:"
_NUMBER_WITH_EXPONENT = re.compile(r"[-+]?[0-9]+(_[0-9]+)*(\.[0-9_]*)?[eE][-+]?[0-9]+$")
_CANONICAL = re.compile(r"0|-?[1-9][0-9]{0,17}|true|false")
_LONGEST_NUMBER = 100


class RepeatedKeyError(UserError):
    pass


class _Scalars(yaml.SafeLoader):
    """As in OmegaConf, `1e-5` is a number and a date is text."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag != f"{_TAG}timestamp"]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


_Scalars.add_implicit_resolver(f"{_TAG}float", _NUMBER_WITH_EXPONENT, list("-+0123456789"))


class _Loader(_Scalars):
    def __init__(self, stream: Any, name: str, allow_repeats: bool) -> None:
        super().__init__(stream)
        self._budget, self._allow_repeats = Budget(name), allow_repeats
        self._open_anchors: list[str | None] = []

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, depth = self.peek_event(), len(self._open_anchors)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor in self._open_anchors:
                mark: Any = event.start_mark
                raise yaml.MarkedYAMLError(problem=f"*{event.anchor} holds itself", problem_mark=mark)
            node = super().compose_node(parent, index)
            self._count_again(node, depth)
            return node
        if not (isinstance(parent, yaml.MappingNode) and index is None and isinstance(event, yaml.ScalarEvent)):
            self._budget.count(getattr(event, "value", ""), depth)  # A key is counted with its value.
        self._open_anchors.append(event.anchor)
        node = super().compose_node(parent, index)
        self._open_anchors.pop()
        if isinstance(node, yaml.MappingNode) and not self._allow_repeats:
            self._refuse_repeats([key for key, _ in node.value if key.tag == f"{_TAG}str"])
        return node

    def _count_again(self, node: Any, depth: int) -> None:
        is_scalar = isinstance(node, yaml.ScalarNode)
        self._budget.count(node.value if is_scalar else "", depth)
        for item in () if is_scalar else node.value:
            self._count_again(item[1] if isinstance(node, yaml.MappingNode) else item, depth + 1)

    def _refuse_repeats(self, keys: list[Any]) -> None:
        seen = set()
        for key in keys:
            if key.value in seen:
                line = key.start_mark.line + 1
                raise RepeatedKeyError(f"{self._budget.name}, line {line}: duplicate key {key.value}. Keep one.")
            seen.add(key.value)

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        keys = super().construct_mapping(node, deep)
        return {key.decode() if isinstance(key, bytes) else key: value for key, value in keys.items()}

    def construct_spelling(self, node: Any) -> Any:
        if len(node.value) > _LONGEST_NUMBER:
            return self.construct_scalar(node)
        try:
            value = yaml.SafeLoader.yaml_constructors[node.tag](self, node)
        except (ValueError, LookupError):
            problem = f"cannot read '{node.value[:40]}' as {node.tag.removeprefix(_TAG)}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None
        is_tagged = self.resolve(yaml.ScalarNode, node.value, (True, False)) != node.tag
        return value if is_tagged or _CANONICAL.fullmatch(node.value) else node.value.encode()


for _kind in ("int", "float", "bool"):
    _Loader.add_constructor(_TAG + _kind, _Loader.construct_spelling)
for _kind in ("binary", "timestamp", "set", "omap", "pairs"):
    _Loader.add_constructor(_TAG + _kind, _Loader.yaml_constructors[None])


def parse(text: str | bytes, name: str, allow_repeats: bool = False) -> Any:
    """Given bytes, the parser detects UTF-16 and byte-order marks."""
    Budget(name).spend("characters", len(text))
    try:
        return _Loader(io.BytesIO(text) if isinstance(text, bytes) else text, name, allow_repeats).get_single_data()
    except yaml.MarkedYAMLError as error:
        marks = [mark.line + 1 for mark in (error.problem_mark, error.context_mark) if mark]
        where = f", line {marks[0]}" if marks and isinstance(text, bytes) else ""
        context = f" {error.context}{f' from line {marks[-1]}' if where else ''}" if error.context else ""
        raise UserError(f"{name}{where}: not readable as YAML: {error.problem}{context}.") from None
    except UserError:
        raise
    except Exception as error:  # A tag can hand a constructor any kind of node.
        raise UserError(f"{name}: not readable as YAML: {' '.join(str(error).split())}") from None


def read(path: Path, allow_repeats: bool = False) -> Any:
    with path.open("rb") as file:
        contents = parse(file.read(MOST["characters"] + 1), str(path), allow_repeats)
    if not isinstance(contents, dict | list | None):
        raise UserError(f"{path} should hold keys such as `model:` and `dataset:`, not a single value.")
    return {} if contents is None else contents


def resolve_scalars(keys: Any, keeps_spelling: Callable[[str, Any], bool]) -> Any:
    """`keeps_spelling` gets a dotted key and YAML's reading of its value, and says whether the text is meant."""

    def meant(key: str, spelling: bytes) -> Any:
        reading = yaml.load(spelling, _Scalars)
        return spelling.decode() if keeps_spelling(key, reading) else reading

    return mapped(keys, lambda key, value: meant(key, value) if isinstance(value, bytes) else value)
