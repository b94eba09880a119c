"""How an option is declared, and how a Python function gets its signature from the declarations."""

import dataclasses
import functools
import inspect
import json
import os
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from inspect import Parameter
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar, get_args

from pydantic import ConfigDict, TypeAdapter, ValidationError

from pgcidl._calls import by_name, refuse_unknown, reporting_bad_paths, shown
from pgcidl._errors import PgcidlError

R = TypeVar("R")

_adapter: Any = functools.cache(TypeAdapter)


class Frame:
    """A pandas DataFrame in the place of a table's file. `place` is its number in a list.

    It has a `path` as a file in the working folder would, which names it in messages.
    """

    NAME = "DataFrame"

    def __init__(self, table: Any, place: int | None = None) -> None:
        self.table = table
        self.path = Path(f"{self.NAME} {place}" if place else self.NAME)

    def __str__(self) -> str:
        return self.path.name


@dataclass(frozen=True)
class Option:
    """An option's help text, and how the command line and `run.json` treat it.

    `metavar` names its value in `--help`. `flag` replaces the flag made from its name, and an
    `argument` has no flag. An option that is `recorded` can change the results, so it is stored
    in `run.json` and must be the same when a run is resumed. One that `is_python_only` takes an
    object, so the command line does not have it.
    """

    metavar: str
    help: str
    flag: str = ""
    argument: bool = False
    repeats: bool = False
    recorded: bool = True
    is_python_only: bool = False


@dataclass(frozen=True)
class Declaration:
    """All that is declared of one option. `default` is `dataclasses.MISSING` if it has none.

    `group` is the field of the command's settings that holds it, and `heading` that group's title.
    """

    name: str
    type: Any
    default: Any
    option: Option
    is_positional: bool
    group: str | None = None
    heading: str | None = None

    @property
    def flag(self) -> str:
        return self.option.flag or f"--{self.name.replace('_', '-')}"

    @property
    def help(self) -> str:
        is_stated = isinstance(self.default, str | int | float) and type(self.default) is not bool
        return self.option.help + (f" Default: {self.default}." if is_stated else "")

    @property
    def parameter(self) -> Parameter:
        kind = Parameter.POSITIONAL_OR_KEYWORD if self.is_positional else Parameter.KEYWORD_ONLY
        default = Parameter.empty if self.default is dataclasses.MISSING else self.default
        return Parameter(self.name, kind, default=default, annotation=self.type)

    def takes(self, kind: Any) -> bool:
        """Whether `kind` occurs anywhere in the type, as `int` does in `list[int] | None`."""

        def parts(hint: Any) -> Iterator[Any]:
            yield hint
            for inner in get_args(hint):
                yield from parts(inner)

        return kind in parts(self.type)


@dataclass(frozen=True)
class Settings:
    """Base of the classes in `settings.py`. A field is an option, or a group of options.

    Flags, TOML keys and Python keywords are flat. `heading` is a group's title in `--help`.
    """

    heading: ClassVar[str | None] = None
    __pydantic_config__ = ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)

    @classmethod
    @functools.cache
    def declarations(cls) -> dict[str, Declaration]:
        """Each option by its name, also those within groups."""
        declared = {}
        for field in dataclasses.fields(cls):
            if isinstance(field.default, Settings):
                for name, inner in field.default.declarations().items():
                    declared[name] = replace(inner, group=field.name, heading=field.default.heading)
            else:
                kind, *_, option = get_args(field.type)
                is_positional = not field.kw_only
                declared[field.name] = Declaration(
                    field.name, kind, field.default, option, is_positional
                )
        return declared

    @classmethod
    def of(cls, **options: Any) -> Self:
        """The settings that have these options, each checked against its type."""
        declared = cls.declarations()
        refuse_unknown(options, list(declared))
        nested: dict[str, Any] = {}
        for name, declaration in declared.items():
            if declaration.default is dataclasses.MISSING and declaration.takes(type(None)):
                options.setdefault(name, None)
        for name, value in options.items():
            group = declared[name].group
            place = nested.setdefault(group, {}) if group else nested
            place[name] = _as_builtin(_as_frames(value) if declared[name].takes(Frame) else value)
        try:
            return _adapter(cls).validate_python(nested)
        except ValidationError as error:
            raise PgcidlError(_describe(error, declared)) from error

    def options(self) -> dict[str, Any]:
        """Each option's value by its name."""
        return {
            name: getattr(getattr(self, declared.group) if declared.group else self, name)
            for name, declared in self.declarations().items()
        }

    def changed(self, **options: Any) -> Self:
        return self.of(**self.options() | options)

    def as_flags(self) -> Iterator[str]:
        """The arguments and flags that give these settings. A module from Python has none."""
        for name, value in self.options().items():
            declared = self.declarations()[name]
            if value is None or value == declared.default:
                continue
            flags = declared.flag.split("/")
            if isinstance(value, bool):
                yield flags[0] if value else flags[-1]
                continue
            for text in _texts(value, declared.option):
                yield from [text] if declared.option.argument else [flags[0], text]

    def recorded(self, **resolved: Any) -> dict[str, Any]:
        """The `settings` of `run.json`. `resolved` replaces values that were left open."""
        declared = self.declarations()
        options = {name: v for name, v in self.options().items() if declared[name].option.recorded}
        return json.loads(json.dumps(options | resolved))

    def portable(self) -> dict[str, Any]:
        """The options that are set, as JSON and with absolute paths. A module is left out."""

        def absolute(path: Any) -> Any:
            if isinstance(path, Frame):
                return Frame.NAME
            if isinstance(path, str | Path):
                return str(as_path(path).absolute() if as_path(path).exists() else path)
            return list(map(absolute, path)) if isinstance(path, Sequence) else None

        options = {}
        for name, value in self.options().items():
            declared = self.declarations()[name]
            value = absolute(value) if declared.takes(Path) else value
            if value not in (None, declared.default):
                options[name] = value
        return json.loads(json.dumps(options))


S = TypeVar("S", bound=Settings)


def command(settings: type[S]) -> Callable[[Callable[[S], R]], Callable[..., R]]:
    """Turn a workflow that takes a settings object into a function that takes its options.

    The arguments are checked against their types, and the docstring gains a section on them.
    """

    def decorate(workflow: Callable[[S], R]) -> Callable[..., R]:
        declared = settings.declarations()
        returns = workflow.__annotations__["return"]
        parameters = [declaration.parameter for declaration in declared.values()]
        signature = inspect.Signature(parameters, return_annotation=returns)

        @functools.wraps(workflow)
        def call(*args: Any, **kwargs: Any) -> R:
            given = settings.of(**by_name(workflow.__name__, signature, args, kwargs))
            with reporting_bad_paths():
                return workflow(given)

        call.__signature__ = signature  # type: ignore[attr-defined]
        call.__annotations__ = {p.name: p.annotation for p in parameters} | {"return": returns}
        call.__doc__ = _with_parameters(inspect.getdoc(workflow) or "", declared)
        return call

    return decorate


def _texts(value: object, option: Option) -> list[str]:
    if isinstance(value, str | Path | Frame | int | float):
        return [str(value)]
    if isinstance(value, Mapping):
        texts = [f"{key}={item}" for key, item in value.items()]
    elif isinstance(value, Sequence):
        texts = [str(item) for item in value]
    else:
        return []
    return texts if option.repeats else [",".join(texts)]


def _with_parameters(text: str, declared: dict[str, Declaration]) -> str:
    lines = ["Parameters", "----------"]
    for name, declaration in declared.items():
        lines += [name, textwrap.indent(textwrap.fill(declaration.help, 80), "    ")]
    summary, returns, rest = text.partition("\n\nReturns\n")
    return f"{summary}\n\n" + "\n".join(lines) + returns + rest


def _as_frames(tables: Any) -> Any:
    """Some tables, with a `Frame` for each pandas object among them."""
    pandas = sys.modules.get("pandas")  # a caller who has none need not wait for it
    kinds = (pandas.DataFrame, pandas.Series) if pandas else ()
    if isinstance(tables, kinds):
        return Frame(tables)
    if not isinstance(tables, list | tuple):
        return tables
    return [
        Frame(table, place) if isinstance(table, kinds) else table
        for place, table in enumerate(tables, 1)
    ]


def _as_builtin(value: Any) -> Any:
    """NumPy's numbers as Python's, and an array, a column or a generator as a list."""
    if hasattr(value, "tolist") and getattr(value, "ndim", None) in (0, 1):
        return value.tolist()
    if isinstance(value, os.PathLike) and not isinstance(value, Path):
        return os.fspath(value)
    return list(value) if isinstance(value, Iterator) else value


def _describe(error: ValidationError, declared: dict[str, Declaration]) -> str:
    faults: dict[str, str] = {}
    for fault in error.errors():
        name = next(str(part) for part in fault["loc"] if part in declared)
        remedy = _remedy(declared[name]) or fault["msg"]
        wrong = f"--{name.replace('_', '-')} cannot be {shown(fault['input'])}. {remedy}."
        missing = f"The setting {name} is required."
        faults.setdefault(name, missing if fault["type"] == "missing" else wrong)
    return "\n".join(faults.values())


def _remedy(declared: Declaration) -> str:
    """What an option of paths takes. Pydantic would name only the first of its types."""
    if declared.takes(Frame):
        return "Give a table's path or a pandas DataFrame, or a list of them"
    if not declared.takes(Path):
        return ""
    one = "a name, a path or a module" if declared.name == "encoder" else "a path"
    return f"Give {one}, or a list of them" if declared.option.repeats else f"Give {one}"


def as_path(path: Path | str) -> Path:
    return Path(path).expanduser()


def as_paths(paths: Path | str | Sequence[Path | str]) -> list[Path]:
    return [as_path(path) for path in ([paths] if isinstance(paths, Path | str) else paths)]


def as_tables(tables: Path | str | Frame | Sequence[Path | str | Frame]) -> list[Path | Frame]:
    listed = [tables] if isinstance(tables, Path | str | Frame) else tables
    return [table if isinstance(table, Frame) else as_path(table) for table in listed]


def as_list(names: str | Sequence[str] | None) -> list[str]:
    """The values of an option that may be repeated. A comma in one does not divide it."""
    if not names:
        return []
    return [names] if isinstance(names, str) else list(names)


def as_names(names: str | Sequence[str] | None) -> list[str] | None:
    """A list of names, from a list or from text with commas."""
    listed = names.split(",") if isinstance(names, str) else names
    return [name.strip() for name in listed] if listed else None
