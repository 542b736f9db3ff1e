"""The base of every config section, and the kinds of value that several have."""

import re
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationInfo, field_validator
from pydantic.fields import FieldInfo

ONE_IS_A_LIST = BeforeValidator(lambda names: [names] if isinstance(names, str) else names)


def seconds_of(duration: str) -> float | None:
    """Reads `90s`, `90m`, `4h`, `2d`, `04:00:00`, `2-00:00:00`, and `90:00` for minutes and seconds."""
    if match := re.fullmatch(r"(\d+\.?\d*) *([smhd])", duration):
        return float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]
    if match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d?):(\d\d?)", duration):
        return int(match[1] or 0) * 86400 + int(match[2]) * 3600 + int(match[3]) * 60 + int(match[4])
    # Below an hour, as in 24:00, hours and minutes may as well be meant.
    if (match := re.fullmatch(r"(\d+):(\d\d?)", duration)) and int(match[1]) >= 60:
        return int(match[1]) * 60 + int(match[2])
    return None


def alternatives(annotation: Any) -> list[Any]:
    """The types that an annotation admits, with its unions and `Annotated` layers opened."""
    if get_origin(annotation) is Annotated:
        return alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [kind for part in get_args(annotation) for kind in alternatives(part)]
    return [annotation]


class Section(BaseModel):
    """A frozen group of keys that refuses any it does not know. A key's docstring is its description.

    A validator raises `ValueError` with the fix; the loader puts the key's full path in front.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        serialize_by_alias=True,
    )

    @classmethod
    def by_key(cls) -> dict[str, FieldInfo]:
        """The fields under the names that a file has for them."""
        return {field.alias or name: field for name, field in cls.model_fields.items()}

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_stray_booleans(cls, value: Any, info: ValidationInfo) -> Any:
        # pydantic would read `tp_size: yes` as 1.
        field = cls.model_fields.get(str(info.field_name))
        if isinstance(value, bool) and field and bool not in alternatives(field.annotation):
            raise ValueError(f"is not a switch, but got {str(value).lower()}. If that is meant as text, quote it")
        return value
