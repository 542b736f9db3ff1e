"""The base of every config section."""

from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator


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

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_stray_booleans(cls, value: Any, info: ValidationInfo) -> Any:
        # pydantic would read `tp_size: yes` as 1.
        field = cls.model_fields.get(str(info.field_name))
        if isinstance(value, bool) and field and bool not in alternatives(field.annotation):
            raise ValueError(f"is not a switch, but got {str(value).lower()}. If that is meant as text, quote it")
        return value
