"""Checking a public function's call, so that a mistake in it gets the command's kind of error."""

import difflib
import errno
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from inspect import Parameter
from typing import Any, ParamSpec, TypeVar

from pgcidl._errors import OS_REMEDY, PgcidlError
from pgcidl._names import listed

P = ParamSpec("P")
R = TypeVar("R")

_SHOWN_LETTERS = 60
_OF_A_PATH = (
    *(errno.ENOENT, errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG),
    *(errno.EACCES, errno.EROFS),
)


def checks_call(function: Callable[P, R]) -> Callable[P, R]:
    """Refuse missing, surplus and unknown arguments with a `PgcidlError`."""
    signature = inspect.signature(function)
    name = function.__name__.replace("__call__", "A model")

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        given = by_name(name, signature, args, kwargs)
        for parameter in signature.parameters.values():
            if parameter.default is Parameter.empty and parameter.name not in given:
                raise PgcidlError(f"The setting {parameter.name} is required.")
        with reporting_bad_paths():
            return function(*args, **kwargs)

    return call


@contextmanager
def reporting_bad_paths() -> Iterator[None]:
    """A path that cannot be used is bad input. A failure of the machine stays an `OSError`."""
    try:
        yield
    except OSError as error:
        if error.errno not in _OF_A_PATH:
            raise
        raise PgcidlError(f"{error}. {OS_REMEDY}") from error


def by_name(
    function: str, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """A call's arguments by their names. Some may be missing."""
    parameters = signature.parameters
    positional = [name for name, p in parameters.items() if p.kind is not Parameter.KEYWORD_ONLY]
    if len(args) > len(positional):
        taken = listed([name for name in positional if name != "self"])
        if not taken:
            raise PgcidlError(f"{function} takes no arguments. Leave them out.")
        raise PgcidlError(
            f"{function} takes only {taken} by position, and {shown(args[len(positional)])} is one "
            "too many. Give an option by its name, and several paths as one list."
        )
    given = dict(zip(positional, args, strict=False))
    if twice := [name for name in given if name in kwargs]:
        raise PgcidlError(
            f"{twice[0]} is given by its name, and by position as {shown(given[twice[0]])}. "
            f"The order is {listed([name for name in positional if name != 'self'])}."
        )
    refuse_unknown(kwargs, [name for name in parameters if name != "self"])
    return given | dict(kwargs)


def refuse_unknown(given: Iterable[str], names: list[str]) -> None:
    faults = []
    for name in given:
        if name in names:
            continue
        close = difflib.get_close_matches(name, names, n=1)
        choices = f"Choose from: {', '.join(names)}." if names else "Leave it out."
        remedy = f"Did you mean {close[0]}?" if close else choices
        faults.append(f"There is no setting named {name!r}. {remedy}")
    if faults:
        raise PgcidlError("\n".join(faults))


def shown(value: object) -> str:
    """A value for a message. A large one, such as a table, is named by its type."""
    text = repr(value)
    is_large = len(text) > _SHOWN_LETTERS or "\n" in text
    return (
        f"a value of type {type(value).__name__}" if is_large and type(value) is not str else text
    )
