"""What a row says of its own reply: KTO's label, or the margin of a reward model's pair."""

import math
from collections.abc import Collection
from contextlib import suppress

from meshtune.components.data.formats.columns import ColumnTemplate, Record, as_switch, as_text, is_empty
from meshtune.components.data.reading.rows import BrokenRow, column_key, excerpt
from meshtune.components.errors import UserError

VERDICT_COLUMNS = ("label", "kto_tag", "thumbs_up", "desirable")
AGAINST = ("false", "thumbs_down", "undesirable", "rejected")
_VERDICTS = dict.fromkeys((*AGAINST, "bad", "no"), False)
_VERDICTS |= dict.fromkeys(("true", "thumbs_up", "desirable", "chosen", "good", "yes"), True)


class Rating:
    def __init__(self, key: str, template: ColumnTemplate | None, section: str) -> None:
        self._key, self._template, self._section = key, template, section
        self.columns = template.columns if template else [key]

    def find_column(self, origin: str, record: Record, taken: Collection[str], is_pair: bool) -> None:
        """On the first row. The `taken` columns are the user's prompt or reply, whatever they are called."""
        if self._key != "label" or self._template:
            return
        free = [column for column in VERDICT_COLUMNS if column not in map(column_key, taken)]
        self.columns = list(filter(None, map(record.find, free)))
        fix = f'Name the label with {self._section}.label, as in "{{{(self.columns or ["column"])[-1]}}}".'
        if len(self.columns) > 1:
            raise UserError(f"{origin}: both {self.columns[0]!r} and {self.columns[1]!r} could be KTO's label. {fix}")
        if not self.columns:
            other_way = "For rows with a chosen and a rejected reply, set method.name: dpo. " * is_pair
            raise UserError(
                f"{origin}: KTO needs one reply in each row, and a label that says whether it is a good one. "
                f"{other_way}{fix} The columns are: {', '.join(map(excerpt, list(record.cells)[:30]))}."
            )

    def of(self, record: Record) -> float:
        text = self._template.fill(record) if self._template else as_text(record.get(self.columns[0]))
        return _verdict(text) if self._key == "label" else _margin(text)


def _verdict(text: str) -> float:
    verdict = _VERDICTS.get(column_key(text), as_switch(text))
    if verdict is None:
        raise BrokenRow(f"the label should be true or false, or 1 or 0, but is {excerpt(text)}")
    return float(verdict)


def _margin(text: str) -> float:
    if is_empty(text):
        return 0.0
    with suppress(ValueError):
        if math.isfinite(margin := float(text)):
            return margin
    raise BrokenRow(f"the margin should be a number, but is {excerpt(text)}")
