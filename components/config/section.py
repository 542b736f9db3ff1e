"""The base of every config section."""

from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator


def admits(annotation: Any, kind: type) -> bool:
    """Whether `kind` is the annotation or one of its alternatives."""
    return annotation is kind or any(admits(part, kind) for part in get_args(annotation))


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
        if isinstance(value, bool) and not admits(cls.model_fields[str(info.field_name)].annotation, bool):
            raise ValueError(f"is not a switch, but got {str(value).lower()}. If that is meant as text, quote it")
        return value
