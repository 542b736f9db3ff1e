"""Write docs/config.md from the typed sections and their docstrings: python docs/write_config_reference.py"""

import ast
import inspect
import json
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from meshtune.components.config.schema import Config
from meshtune.components.config.section import Section, alternatives

PAGE = Path(__file__).with_name("config.md")
_INTRODUCTION = """# Config reference

Every key, with its type and default. Only `model` and `dataset` are required, and an unknown key is refused.
[training.md](training.md#config-files) shows how to compose files and override keys.

`python docs/write_config_reference.py` writes this page from `components/config/`. Edit the docstrings there.
"""
_TYPES = {str: "text", int: "integer", float: "number", bool: "boolean", dict: "mapping", tuple: "list"}


def reference() -> str:
    return "\n".join([_INTRODUCTION, *_tables(Config, "", "", {})])


def _tables(section: type[Section], path: str, summary: str, seen: dict[type[Section], str]) -> Iterator[str]:
    yield f"## `{path}`\n" if path else "## Top level\n"
    summary = " ".join(filter(None, [summary, " ".join((section.__doc__ or "").split())]))
    if section in seen:
        yield f"The keys of [`{seen[section]}`](#{seen[section]}). {summary}\n"
        return
    seen[section] = path
    if summary:
        yield f"{summary}\n"
    rows, inner_sections, meanings = [], [], _docstrings(section)
    for name, field in section.model_fields.items():
        key, kinds = field.alias or name, alternatives(field.annotation)
        items = [get_args(kind)[0] if get_origin(kind) is tuple else kind for kind in kinds]
        if sections := [kind for kind in dict.fromkeys(items) if isinstance(kind, type) and issubclass(kind, Section)]:
            for inner in sections:
                title = f"{key}: {{name: {inner.model_fields['name'].default}}}" if len(sections) > 1 else key
                inner_sections.append((inner, f"{path}.{title}".lstrip("."), meanings.get(name, "")))
        else:
            cells = f"`{key}`", _type(kinds), _default(field), meanings.get(name, "").replace("|", "\\|")
            rows.append(f"| {' | '.join(cells)} |")
    yield "\n".join(["| Key | Type | Default | Meaning |", "|---|---|---|---|", *rows, ""])
    for inner, inner_path, meaning in inner_sections:
        yield from _tables(inner, inner_path, meaning, seen)


def _docstrings(section: type[Section]) -> dict[str, str]:
    """Python drops the string that follows an attribute, so it is read from the source."""
    found = {}
    for base in reversed(section.__mro__[: section.__mro__.index(Section)]):
        (definition,) = ast.parse(inspect.getsource(base)).body
        for pair in pairwise(definition.body):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    found[name] = " ".join(text.split())
    return found


def _type(kinds: list[Any]) -> str:
    names = []
    for kind in kinds:
        if get_origin(kind) is Literal:
            names += [f"`{choice}`" for choice in get_args(kind)]
        elif kind is not type(None):
            names.append(_TYPES[get_origin(kind) or kind])
    return ", ".join(dict.fromkeys(name for name in names if name != "integer" or "number" not in names))


def _default(field: FieldInfo) -> str:
    default = None if field.is_required() else field.get_default(call_default_factory=True)
    return "" if default in (None, (), {}) else f"`{default if isinstance(default, str) else json.dumps(default)}`"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
