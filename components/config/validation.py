"""Plain keys to a `Config`, with pydantic's findings reworded to name the key and the fix."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import PurePath
from typing import Any, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from meshtune.components.config.hints import hint
from meshtune.components.config.schema import Config
from meshtune.components.config.section import Section, alternatives
from meshtune.components.errors import UserError

_WRONG_SHAPE = ("model_type", "tuple_type")
_PATH_KEYS = (
    *("output_dir", "restore_from", "path", "pretrained_model_name_or_path", "config", "tokenizer"),
    *("dir", "log_dir", "job_dir", "hf_home", "reference", "base_model"),
)
_LONGEST_NAME, _LONGEST_PATH = 255, 4000


def validate(keys: dict[str, Any]) -> Config:
    try:
        return Config.model_validate(keys)
    except ValidationError as error:
        by_key: dict[str, list[ErrorDetails]] = {}
        for finding in error.errors():
            by_key.setdefault(".".join(_locate(finding["loc"])[0]), []).append(finding)
        # Every alternative of a union complains. One that got inside the value is the one that the user meant.
        messages = [
            _describe(key, findings)
            for key, findings in by_key.items()
            if not any(other.startswith(f"{key}.") for other in by_key)
        ]
        raise UserError("\n".join(messages)) from None


def check_values(value: Any, key: str = "") -> None:
    """What no key can hold: the system, a tokenizer or an array would fail on it, far from the config."""
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            check_values(name, f"A key of {key or 'the config'}")
            check_values(item, f"{key}.{name}" if key else str(name))
    elif isinstance(value, int) and abs(value) >= 2**63 and not takes_only_text(key):
        raise UserError(f"{key}: this number is too large. The limit is {2**63 - 1:,}.")
    elif isinstance(value, str):
        if found := re.search("[\0\ud800-\udfff]", value):
            raise UserError(f"{key}: has {found[0]!a}, which is not a character of any text. Remove it.")
        is_path = key.rpartition(".")[2] in _PATH_KEYS and str in _kinds(key) and "://" not in value
        if (is_path or key == "wandb.save_dir") and (problem := path_problem(value)):
            raise UserError(f"{key}: {problem}.")


def path_problem(path: str) -> str | None:
    if "\0" in path:
        return "a path cannot hold the character NUL"
    if os.path.expanduser(path).startswith("~") and (first := PurePath(path).parts[0]) != "~":  # noqa: PTH111
        return f"'{first}' means the home of a user '{first[1:]}', and there is none. For your own home, write ~/"
    sizes = [len(os.fsencode(name)) for name in PurePath(path).parts]
    if max(sizes, default=0) > _LONGEST_NAME or len(os.fsencode(path)) > _LONGEST_PATH:
        return f"the path is too long. A name in it can have {_LONGEST_NAME} bytes, and all of it {_LONGEST_PATH}"
    return None


def takes_only_text(key: str) -> bool:
    return set(_kinds(key)) - {type(None)} == {str}


def keeps_spelling(key: str, reading: Any) -> bool:
    """Whether a value that YAML reads as a number or a switch is meant as the text that was typed."""
    if isinstance(reading, bool):
        return key.startswith("slurm.env_vars.")  # For any other text, `no` may well mean "none", and is refused.
    return str in _kinds(key)


def plain_default(key: str) -> str | float | None:
    """The default of a dotted key, if that is one value, whatever the other keys are."""
    parent, _, name = key.rpartition(".")
    sections = _sections(_kinds(parent)) if parent else [Config]
    # Validation data inherits its keys, and a list may not have that entry.
    if len(sections) != 1 or name not in sections[0].by_key() or re.search(r"^validation_dataset|\.\d", parent):
        return None
    return default if isinstance(default := sections[0].by_key()[name].default, str | int | float) else None


def _kinds(key: str) -> list[Any]:
    """The types that a dotted key admits. None for a key that the schema does not have."""
    path = [int(part) if re.fullmatch(r"[0-9]{1,9}", part) else part for part in key.split(".")]
    kinds: list[Any] = [Config]
    for length in range(1, len(path) + 1):
        if tables := [kind for kind in kinds if get_origin(kind) is dict]:
            return alternatives(get_args(tables[0])[1])  # The rest is the table's own key, which may have dots.
        found, kinds = _locate(path[:length])
        if len(found) < length:
            return []
    return kinds


def _locate(location: Sequence[int | str]) -> tuple[list[str], list[Any]]:
    """Follow a location through the schema: the user's keys on the way, and the types that the last one admits."""
    path: list[str] = []
    kinds: list[Any] = [Config]
    for part in location:
        section = next((kind for kind in _sections(kinds) if part in kind.model_fields), _section_among(kinds))
        fields = section.by_key() if section else {}
        if isinstance(part, int):
            kinds = [get_args(kind)[0] for kind in kinds if get_origin(kind) is tuple]
        elif part in fields:
            kinds = alternatives(fields[part].annotation)
        elif section is None or part == section.__name__ or "[" in part:
            continue  # pydantic's name for an alternative of a union
        else:
            kinds = []
        path.append(str(part))
    return path, kinds


def _sections(kinds: Sequence[Any]) -> list[type[Section]]:
    return [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)]


def _section_among(kinds: Sequence[Any]) -> type[Section] | None:
    return next(iter(_sections(kinds)), None)


def _all_keys(section: type[Section], prefix: str = "") -> Iterator[str]:
    for key, field in section.by_key().items():
        yield prefix + key
        for inner in _sections(alternatives(field.annotation)):
            yield from _all_keys(inner, f"{prefix}{key}.")


def _describe(key: str, findings: list[ErrorDetails]) -> str:
    first = findings[0]
    if first["type"] in ("extra_forbidden", "invalid_key"):
        return f"{key}: unknown key. {_nearest_key(key, first['loc'])}"
    if first["type"] == "missing":
        return f"{key}: this key is required."
    if first["type"] == "value_error":
        return f"{key}{': ' if key else ''}{first['ctx']['error']}."
    if all(finding["type"] in _WRONG_SHAPE for finding in findings):
        section = _section_among(_locate(first["loc"])[1])
        wanted = f"a section with keys such as {next(_all_keys(section))}" if section else "a list, such as [a, b]"
        return f"{key}: should be {wanted}, but got {first['input']!r:.200}."
    wanted = ", or ".join(finding["msg"].removeprefix("Input should be ").split(", unable")[0] for finding in findings)
    is_bare_template = first["type"] == "string_type" and isinstance(first["input"], dict)
    advice = " Put text that starts with a brace in quotes." if is_bare_template else ""
    return f"{key}: should be {wanted}, but got {first['input']!r:.200}.{advice}"


def _nearest_key(key: str, location: Sequence[int | str]) -> str:
    sections = _sections(_locate(location[:-1])[1]) or [Config]  # `method` has one for each name.
    return key_hint(key, {other for section in sections for other in section.by_key()})


def key_hint(key: str, siblings: Collection[str]) -> str:
    return hint(key, siblings, list(_all_keys(Config)))
