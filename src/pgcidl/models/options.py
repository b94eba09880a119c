"""Declaring a model's options, and parsing them from a command line, TOML or JSON."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pgcidl._errors import PgcidlError

T = TypeVar("T")
Number = TypeVar("Number", int, float)


def parse_options(defaults: Any, given: Mapping[str, object], model: str) -> Any:
    """Copy the dataclass `defaults` with the given values, each checked and read as its type."""
    fields = {field.name: field for field in dataclasses.fields(defaults)}
    values = {}
    for spelling, value in given.items():
        name = spelling.replace("-", "_")
        if name not in fields:
            choices = f"Its options are: {', '.join(fields)}." if fields else "It takes none."
            raise PgcidlError(f"The model {model} has no option {spelling!r}. {choices}")
        default = getattr(defaults, name)
        try:
            values[name] = _converted(value, default)
        except (ValueError, TypeError) as error:
            like = f"a value like its default, {default}"
            hint = "a number, or auto" if default is None else like
            message = f"The model option {name} cannot be {value!r}. Give {hint}."
            raise PgcidlError(message) from error
        if rule := fields[name].metadata:
            require(rule["holds"](values[name]), name, rule["wanted"])
    return dataclasses.replace(defaults, **values)


def require(holds: bool, option: str, wanted: str) -> None:
    if not holds:
        raise PgcidlError(f"The model option {option} must be {wanted}.")


def checked(default: T, holds: Callable[[T], bool], wanted: str) -> T:
    """A dataclass field for which `parse_options` accepts only values that satisfy `holds`."""
    return dataclasses.field(default=default, metadata={"holds": holds, "wanted": wanted})


def at_least_one(default: int) -> int:
    return checked(default, lambda value: value > 0, "at least 1")


def non_negative(default: Number) -> Number:
    return checked(default, lambda value: 0 <= value < math.inf, "0 or more")


def chosen(holds: Callable[[float], bool], wanted: str) -> float | None:
    """A number that the model chooses for itself, unless it is given. "auto" stands for None."""
    return checked(None, lambda value: value is None or holds(value), f"{wanted}, or auto")


def one_of(*choices: str, default: str) -> str:
    return checked(default, choices.__contains__, f"{', '.join(choices[:-1])} or {choices[-1]}")


def _converted(value: Any, default: object) -> object:
    """Convert `value` to the type of `default`."""
    if default is None:
        return None if value in (None, "auto") else float(str(value))
    if isinstance(default, tuple):
        parts = value.split(",") if isinstance(value, str) else value
        return tuple(_converted(part, default[0]) for part in parts)
    # Through text, so that 2.5 is refused as an integer and not cut to 2.
    kind: Any = type(default)
    return kind(str(value))
