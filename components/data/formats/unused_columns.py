"""Columns that no format trains on, but that change what a row should teach. They are never passed over in silence."""

from collections.abc import Collection

from meshtune.components.data.dialects import IMAGE_COLUMNS, MEDIA_KEYS
from meshtune.components.data.formats.columns import Record, as_switch, as_text, is_empty
from meshtune.components.data.formats.messages import NO_AUDIO_OR_VIDEO
from meshtune.components.data.formats.ratings import AGAINST, VERDICT_COLUMNS
from meshtune.components.data.reading.rows import BrokenRow, column_key, excerpt
from meshtune.components.errors import UserError

_WEIGHTS = ("weight", "sample_weight", "loss_weight", "loss_scale")


class UnusedColumns:
    """Watches the columns of one dataset that its format and templates leave over."""

    def __init__(self, section: str, used: Collection[str], has_templates: bool) -> None:
        self._section, self._used, self._has_templates = section, set(map(column_key, used)), has_templates
        self._first_zero: dict[str, str] = {}
        self._classes: set[str] = set()

    def among(self, columns: Collection[str]) -> list[str]:
        return [column for column in columns if column_key(column) not in self._used]

    def check(self, origin: str, record: Record, has_replies: bool) -> None:
        for column in self.among(record.cells):
            key, value = column_key(column), record.cells[column]
            if key in MEDIA_KEYS and key not in IMAGE_COLUMNS and not is_empty(value):
                raise BrokenRow(f"the column {column!r} is filled. {NO_AUDIO_OR_VIDEO}. {self._or(column)}")
            if key in _WEIGHTS and not is_empty(value) and not as_switch(value):
                record.notes.add(f"have a {column!r} other than 1, which is not used: every row counts alike")
            if key in VERDICT_COLUMNS and has_replies and not is_empty(value):
                if column_key(as_text(value)) in AGAINST:
                    raise BrokenRow(self._against(column, as_text(value)))
                if (switch := as_switch(value)) is None:
                    self._classes.add(column)
                elif not switch and not (self._has_templates and key == "label"):
                    self._first_zero.setdefault(column, origin)

    def conclude(self) -> None:
        """Only the whole column tells whether 0 is a verdict, or the first of several classes."""
        for column, origin in self._first_zero.items():
            if column not in self._classes:
                raise UserError(f"{origin}: {self._against(column, '0')}.")

    def _against(self, column: str, value: str) -> str:
        return (
            f"the column {column!r} is {excerpt(value)}, which marks a reply to avoid, but every reply is trained "
            f"as a good one. To learn from both kinds, set method.name: kto. {self._or(column)}"
        )

    def _or(self, column: str) -> str:
        return f"Remove such rows, or set {self._section}.ignore_columns: [{column}] if the column does not matter"
