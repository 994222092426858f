"""The base of every package's settings, and validation with readable messages."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import (
    BaseModel,
    ConfigDict,
    PlainSerializer,
    ValidationError,
    ValidationInfo,
    WrapValidator,
    field_validator,
)

from dgseg.errors import DgsegError, suggest_choice

AUTO = "auto"
UNRESOLVED = -1
"""The value of a numeric setting that is "auto"."""
OR_AUTO = (
    WrapValidator(lambda value, validate: UNRESOLVED if value == AUTO else validate(value)),
    PlainSerializer(lambda value: AUTO if value == UNRESOLVED else value),
)
"""Metadata for the `Annotated` type of a numeric setting that may be "auto"."""


class Settings(BaseModel):
    """Immutable settings in which an unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _reject_bool_as_number(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise ValueError("it is not a boolean setting")
        return value


def flatten_table(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested tables, under dotted keys."""
    for key, value in table.items():
        if isinstance(value, Mapping) and value:
            yield from flatten_table(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def validate_settings[SettingsT: Settings](
    settings_type: type[SettingsT], values: Any, prefix: str = ""
) -> SettingsT:
    """Build settings from plain values, or raise an error with the dotted key of the first invalid one."""
    try:
        return settings_type.model_validate(values)
    except ValidationError as error:
        details = error.errors()[0]
    path = [part for part in details["loc"] if isinstance(part, str)]
    key = (prefix + ".".join(path)).rstrip(".")
    if details["type"] == "extra_forbidden":
        unknown_key = next(flatten_table({key: details["input"]}))[0]
        hint = suggest_choice(unknown_key, _iter_keys(settings_type, prefix))
        raise DgsegError(f"Unknown setting '{unknown_key}'. {hint}")
    reason = details["ctx"]["error"] if details["type"] == "value_error" else details["msg"]
    if details["type"] == "tuple_type" or (
        details["type"] == "missing" and isinstance(details["loc"][-1], int)
    ):
        reason = 'write the whole list in brackets, such as [1, 4] or ["a", "b"]'
    elif details["type"] in ("model_type", "dict_type"):
        reason = f"it is a table, so write [{key}] with its keys below"
    elif details["type"] == "missing":
        raise DgsegError(f"The setting '{key}' is missing. Set it.")
    if not key:
        raise DgsegError(reason, ".")
    value = "is invalid" if isinstance(details["input"], Mapping) else f"cannot be {details['input']!r}"
    raise DgsegError(f"The setting '{key}' {value}: ", reason, ".")


def _iter_keys(settings_type: type[BaseModel], prefix: str) -> Iterator[str]:
    for name, field in settings_type.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _iter_keys(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name
