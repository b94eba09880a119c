"""How an option is declared, and how a Python function gets its signature from the declarations."""

import dataclasses
import difflib
import functools
import inspect
import json
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, ParamSpec, TypeVar, get_args, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from pgcidl._errors import PgcidlError

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S")


@dataclass(frozen=True)
class Option:
    """An option's help text, and how the command line and `run.json` treat it.

    `metavar` names its value in `--help`. `flag` replaces the flag made from its name, and an
    `argument` has no flag. An option that is `recorded` can change the results, so it is stored
    in `run.json` and must be the same when a run is resumed.
    """

    metavar: str
    help: str
    flag: str = ""
    argument: bool = False
    repeats: bool = False
    recorded: bool = True


@dataclass(frozen=True)
class Declaration:
    """All that is declared of one option. `default` is `dataclasses.MISSING` if it has none."""

    type: Any
    default: Any
    option: Option
    heading: str | None

    @property
    def help(self) -> str:
        is_stated = isinstance(self.default, str | int | float) and type(self.default) is not bool
        return self.option.help + (f" Default: {self.default}." if is_stated else "")

    def takes(self, kind: type) -> bool:
        """Whether `kind` occurs anywhere in the type, as `int` does in `list[int] | None`."""

        def parts(hint: Any) -> Iterator[Any]:
            yield hint
            yield from (part for inner in get_args(hint) for part in parts(inner))

        return kind in parts(self.type)


@dataclass(frozen=True)
class Settings:
    """Base of the classes in `settings.py`. `heading` is a group's title in `--help`."""

    heading: ClassVar[str | None] = None
    __pydantic_config__ = ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)

    @classmethod
    def declarations(cls) -> dict[str, Declaration]:
        declared = {}
        for field in dataclasses.fields(cls):
            kind, *_, option = get_args(field.type)
            assert isinstance(option, Option), f"{field.name} has no Option"
            group = next(c for c in cls.__mro__ if field.name in inspect.get_annotations(c))
            heading = vars(group).get("heading")
            declared[field.name] = Declaration(kind, field.default, option, heading)
        return declared

    def values(self, group: type["Settings"]) -> dict[str, Any]:
        """The values of the options that `group`, one of the base classes, declares."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(group)}

    def recorded(self, **resolved: Any) -> dict[str, Any]:
        """The `settings` of `run.json`. `resolved` replaces values that were left open."""
        names = (name for name, own in self.declarations().items() if own.option.recorded)
        return json.loads(json.dumps({name: getattr(self, name) for name in names} | resolved))


def command(settings: Callable[P, S]) -> Callable[[Callable[[S], R]], Callable[P, R]]:
    """Turn a workflow that takes a settings object into a function that takes its options.

    The arguments are checked against their types, and the docstring gains a section on them.
    """
    kind: Any = settings

    def decorate(workflow: Callable[[S], R]) -> Callable[P, R]:
        declared, returns = kind.declarations(), workflow.__annotations__["return"]
        own, types = inspect.signature(kind).parameters.values(), get_type_hints(kind)
        parameters = [parameter.replace(annotation=types[parameter.name]) for parameter in own]
        signature = inspect.Signature(parameters, return_annotation=returns)

        @functools.wraps(workflow)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            _refuse_unknown(list(kwargs), list(declared))
            try:
                given = signature.bind_partial(*args, **kwargs).arguments
                checked = TypeAdapter(kind).validate_python(given)
            except ValidationError as error:
                raise PgcidlError(_describe(error)) from error
            return workflow(checked)

        call.__signature__ = signature  # type: ignore[attr-defined]
        call.__annotations__ = {p.name: p.annotation for p in parameters} | {"return": returns}
        call.__doc__ = _with_parameters(inspect.getdoc(workflow) or "", signature, declared)
        return call

    return decorate


def _with_parameters(
    text: str, signature: inspect.Signature, declared: dict[str, Declaration]
) -> str:
    lines = ["Parameters", "----------"]
    for name in signature.parameters:
        lines += [name, textwrap.indent(textwrap.fill(declared[name].help, 80), "    ")]
    summary, returns, rest = text.partition("\n\nReturns\n")
    return f"{summary}\n\n" + "\n".join(lines) + returns + rest


def _refuse_unknown(given: list[str], names: list[str]) -> None:
    faults = []
    for name in (name for name in given if name not in names):
        close = difflib.get_close_matches(name, names, n=1)
        remedy = f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(names)}."
        faults.append(f"There is no setting named {name!r}. {remedy}")
    if faults:
        raise PgcidlError("\n".join(faults))


def _describe(error: ValidationError) -> str:
    faults: dict[str, str] = {}
    for fault in error.errors():
        name = str(fault["loc"][0])
        wrong = f"--{name.replace('_', '-')} cannot be {fault['input']!r}. {fault['msg']}."
        missing = f"The setting {name} is required."
        faults.setdefault(name, missing if fault["type"] == "missing" else wrong)
    return "\n".join(faults.values())


def as_path(path: Path | str) -> Path:
    return Path(path).expanduser()


def as_paths(paths: Path | str | Sequence[Path | str]) -> list[Path]:
    return [as_path(path) for path in ([paths] if isinstance(paths, Path | str) else paths)]


def as_list(names: str | Sequence[str] | None) -> list[str]:
    """The values of an option that may be repeated. A comma in one does not divide it."""
    return [names] if names and isinstance(names, str) else list(names or ())


def as_names(names: str | Sequence[str] | None) -> list[str] | None:
    """A list of names, from a list or from text with commas."""
    listed = names.split(",") if isinstance(names, str) else names
    return [name.strip() for name in listed] if listed else None
