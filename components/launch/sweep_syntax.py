"""Overrides in Hydra's sweep syntax to the runs that they mean."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import QuotedString
from hydra.errors import HydraException

from meshtune.components.config.overrides import split_overrides
from meshtune.components.config.validation import takes_only_text
from meshtune.components.errors import UserError

_MOST_RUNS = 1000
_LONGEST_NAME = 120
_BARE_WORD = re.compile(r"""'[^']*'|"[^"]*"|(?:^|(?<=[,(]))\s*([\w.+-]+)\s*(?=[,)]|$)""")
_HOW = "Write a,b or range(1,4), and put text with commas, braces or brackets in quotes: \"key='x, y','{z}'\"."


class Point(NamedTuple):
    swept: dict[str, str]
    """The values that tell this run from the others."""
    overrides: list[str]

    @property
    def name(self) -> str:
        """A folder name that depends on the values alone, so that a sweep can be widened or reordered later."""
        exact = "+".join(f"{key}={value}" for key, value in sorted(self.swept.items()))
        safe = re.sub(r"[^A-Za-z0-9_.=+-]", "_", exact)[:_LONGEST_NAME]
        # Some file systems ignore case.
        is_faithful = safe == exact.lower()
        return safe if is_faithful else f"{safe}-{hashlib.sha256(exact.encode()).hexdigest()[:8]}"


def expand(words: Sequence[str]) -> list[Point]:
    """Every combination, with the last key changing fastest."""
    axes = {key: _choices(key, text) for key, text in split_overrides(words)}
    swept = [key for key, (is_sweep, _) in axes.items() if is_sweep]
    if not swept:
        raise UserError("--multirun needs an override with several values, as in optimizer.lr=1e-5,3e-5.")
    if math.prod(len(values) for _, values in axes.values()) > _MOST_RUNS:
        raise UserError(f"--multirun: this sweep has more than {_MOST_RUNS} runs. Give fewer values.")
    points = []
    for values in itertools.product(*(values for _, values in axes.values())):
        chosen = dict(zip(axes, values, strict=True))
        points.append(Point({key: chosen[key] for key in swept}, [f"{key}={value}" for key, value in chosen.items()]))
    return points


def _choices(key: str, text: str) -> tuple[bool, list[str]]:
    # To Hydra, the text 1.10 would be a number, and the same run as 1.1.
    spelled = _BARE_WORD.sub(_quoted, text) if takes_only_text(key) and "range(" not in text else text
    try:
        override = OverridesParser.create().parse_override(f"key={spelled}")
    except HydraException:
        if "," in text:
            raise UserError(f"{key}: cannot read '{text}' as a sweep. {_HOW}") from None
        return False, [text]  # Hydra's grammar is narrower than ours: it has no bare {column}.
    if not override.is_sweep_override():
        return False, [text]
    try:
        values = [_spelled(value) for value in itertools.islice(override.sweep_iterator(), _MOST_RUNS + 1)]
    except HydraException:
        values = []  # Such as interval() and glob().
    if not values:
        raise UserError(f"{key}: '{text}' gives no list of values. {_HOW}")
    return True, list(dict.fromkeys(values))


def _quoted(match: re.Match[str]) -> str:
    return f"'{match[1]}'" if match[1] else match[0]


def _spelled(value: Any) -> str:
    if isinstance(value, QuotedString):
        return value.text
    return value if isinstance(value, str) else json.dumps(value, default=lambda quoted: quoted.text)
