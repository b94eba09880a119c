"""A model's options, from the text of a command line or the values of TOML and JSON."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from pgcidl._errors import PgcidlError

T = TypeVar("T")


def parse_options(defaults: T, given: Mapping[str, object], model: str) -> T:
    """The dataclass `defaults` with the given values, each read as the type of its default."""
    known = vars(defaults)
    values = {}
    for spelling, value in given.items():
        name = spelling.replace("-", "_")
        if name not in known:
            choices = f"Its options are: {', '.join(known)}." if known else "It takes none."
            raise PgcidlError(f"The model {model} has no option {spelling!r}. {choices}")
        try:
            values[name] = _like(known[name], value)
        except (ValueError, TypeError) as error:
            raise PgcidlError(
                f"The model option {name} cannot be {value!r}. Give a value like its default, "
                f"{known[name]}."
            ) from error
    return dataclasses.replace(defaults, **values)  # type: ignore[type-var]


def require(holds: bool, option: str, wanted: str) -> None:
    if not holds:
        raise PgcidlError(f"The model option {option} must be {wanted}.")


def require_counts(options: object, *names: str) -> None:
    for name in names:
        require(getattr(options, name) > 0, name, "at least 1")


def require_choice(options: object, name: str, *choices: str) -> None:
    require(getattr(options, name) in choices, name, f"{', '.join(choices[:-1])} or {choices[-1]}")


def _like(default: object, value: Any) -> object:
    if isinstance(default, tuple):
        parts = value.split(",") if isinstance(value, str) else value
        return tuple(_like(default[0], part) for part in parts)
    # Through text, so that 2.5 is refused as an integer and not cut to 2.
    kind: Any = type(default)
    return kind(str(value))
