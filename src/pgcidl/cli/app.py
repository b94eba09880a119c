"""The `pgcidl` command: flags and TOML as `settings.py` declares them, a workflow, and a status."""

import atexit
import dataclasses
import gc
import importlib
import inspect
import io
import logging
import os
import signal
import sys
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand, TyperGroup

from pgcidl._console import log
from pgcidl._errors import OS_REMEDY, FirstRankError, PgcidlError
from pgcidl._launch import ranks
from pgcidl._names import listed
from pgcidl._options import Declaration, Settings
from pgcidl.cli import output
from pgcidl.settings import COMMANDS, ComputeSettings


def with_config_file(
    flags: dict[str, Any], config: Path | None, declared: dict[str, Declaration]
) -> dict[str, Any]:
    """The file's settings, overridden by the flags that were given. The workflow checks them."""
    given = {name: _once(v, declared[name]) for name, v in flags.items() if v is not None}
    settings = _read_toml(config, declared) if config else {}
    if pairs := given.pop("model_options", None):
        in_file = settings.get("model_options", {})
        if isinstance(in_file, dict):
            given["model_options"] = in_file | dict(map(_split_pair, pairs))
    return settings | given


def _once(value: Any, declared: Declaration) -> Any:
    """A flag's one value. Only those that describe the machine may override an earlier one."""
    if declared.option.repeats or not isinstance(value, list):
        return value
    if len(set(value)) > 1 and declared.name not in ComputeSettings.declarations():
        values = listed([*map(str, value)])
        raise PgcidlError(f"{declared.flag} is given as {values}, and takes one value. Keep one.")
    return value[-1]


def _read_toml(path: Path, declared: dict[str, Declaration]) -> dict[str, Any]:
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise PgcidlError(
            f"The settings file {path} cannot be read ({error}). It must be UTF-8 TOML, with "
            'lines such as: model = "abmil"'
        ) from error
    settings = {name.replace("-", "_"): value for name, value in content.items()}
    if len(settings) < len(content):
        raise PgcidlError(f"{path} has a setting twice, with - and with _. Keep one.")

    known = {name for command in COMMANDS.values() for name in command.declarations()}
    if others := sorted(settings.keys() & known - declared.keys()):
        log.info(f"{path.name} has settings for other commands: {', '.join(others)}.")
        settings = {name: value for name, value in settings.items() if name not in others}

    def from_here(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(from_here, value))
        return path.parent / Path(value).expanduser() if isinstance(value, str) else value

    for name in settings.keys() & declared.keys():
        if name == "encoder":
            settings[name] = _encoder_from(path.parent, settings[name])
        elif declared[name].takes(Path):
            settings[name] = from_here(settings[name])
    return settings


def _encoder_from(here: Path, choice: Any) -> Any:
    """Make an encoder's folder, alone or after NAME=, relative to `here`. Names stay the same."""
    if isinstance(choice, list):
        return [_encoder_from(here, one) for one in choice]
    if (here / str(choice)).exists():
        return str(here / str(choice))
    name, _, folder = str(choice).partition("=")
    return f"{name}={here / Path(folder).expanduser()}" if folder else choice


def _split_pair(pair: str) -> tuple[str, str]:
    name, equals, value = pair.partition("=")
    if not equals:
        raise PgcidlError(f"--model-option takes KEY=VALUE, such as smoothing=off, not {pair!r}.")
    return name.strip(), value.strip()


class _PlainHelp:
    """Keeps Python's types, such as <bool>, out of the help. Typer has no setting for that."""

    def get_params(self, context: Any) -> Any:
        parameters = super().get_params(context)  # type: ignore[misc]
        for parameter in parameters:
            parameter.display_type = lambda *_, **__: ""
        return parameters


class _Command(_PlainHelp, TyperCommand): ...


class _Group(_PlainHelp, TyperGroup): ...


app = typer.Typer(
    cls=_Group, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("pgcidl"))
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Train and apply whole-slide classifiers that show their reasons. For research only."""


def _imported(name: str) -> ModuleType:
    """Import a module, and hide it from the garbage collector, which saves a second or two."""
    if name not in sys.modules:
        gc.disable()
        try:
            importlib.import_module(name)
        finally:
            gc.freeze()
            gc.enable()
    return sys.modules[name]


def _with_flags(settings: type[Settings]) -> dict[str, Declaration]:
    return {name: d for name, d in settings.declarations().items() if not d.option.is_python_only}


def _add_command(name: str, settings: type[Settings]) -> None:
    declared = _with_flags(settings)

    def run(as_json: bool = False, config: Path | None = None, **flags: Any) -> None:
        module = "viewer.server" if name == "view" else f"workflows.{name}"
        options = with_config_file(flags, config, declared)
        absent = {d.name: None for d in declared.values() if d.default is dataclasses.MISSING}
        # Imported only now, so that --help does not wait for PyTorch.
        outcome = getattr(_imported(f"pgcidl.{module}"), name)(**absent | options)
        if not ranks().rank:  # under torchrun, the first process prints for all
            raise typer.Exit(output.show(name, outcome, as_json))

    run.__signature__ = inspect.Signature(list(_parameters(name, settings)))  # type: ignore[attr-defined]
    app.command(name, cls=_Command, help=settings.__doc__)(run)


def _parameters(command: str, settings: type[Settings]) -> Iterator[inspect.Parameter]:
    """The parameters from which Typer makes a command's arguments and flags."""

    def parameter(name: str, kind: Any, info: Any) -> inspect.Parameter:
        return inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=info, annotation=kind
        )

    declared = _with_flags(settings)
    for declaration in declared.values():
        yield parameter(declaration.name, *_flag(declaration, "runs" not in declared))
    if command == "inspect":
        text = "Print JSON in place of a table."
        yield parameter("as_json", bool, typer.Option(False, "--json", help=text))
    if "inputs" in declared:
        text = "These options as TOML. Flags win."
        yield parameter("config", Path | None, typer.Option(None, metavar="FILE", help=text))


def _flag(declared: Declaration, needs_arguments: bool) -> tuple[Any, Any]:
    """An option's type and description for Typer. A flag that is not given has the value None."""
    option = declared.option
    kind: Any = next((kind for kind in (bool, int, float) if declared.takes(kind)), str)
    if option.repeats:
        kind = list[str]
    elif kind is not bool and not option.argument:  # so that a second value is noticed
        kind = list[kind]
    if option.argument:
        default = ... if needs_arguments else None
        return kind, typer.Argument(default, metavar=option.metavar, help=declared.help)
    is_required = declared.default is dataclasses.MISSING and not declared.takes(type(None))
    return kind | None, typer.Option(
        ... if is_required else None,
        declared.flag,
        metavar=option.metavar,
        help=f"{declared.help} May be repeated." if option.repeats else declared.help,
        rich_help_panel=declared.heading,
    )


for _name, _settings in COMMANDS.items():
    _add_command(_name, _settings)


def _stop(number: int, frame: object) -> NoReturn:
    """Handle Ctrl-C or a scheduler's SIGTERM. The exception removes any half-written file."""
    if not ranks().rank:
        print("Stopped. Run the same command again to go on.", file=sys.stderr)
    sys.exit(128 + number)


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console may lack the letters of an id
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("pgcidl")
    log.handlers = [output.StderrHandler()]
    log.propagate = False
    log.setLevel(logging.INFO)
    handlers = {number: signal.signal(number, _stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        app(arguments, prog_name="pgcidl")
    except FirstRankError:
        pass  # failing first would have torchrun stop rank 0 before it says why
    except (PgcidlError, OSError) as error:
        remedy = ""
        if isinstance(error, OSError):
            remedy = f". {OS_REMEDY}"
        print(f"error: {error}{remedy}", file=sys.stderr)
        sys.exit(output.NOTHING_DONE)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def command_line() -> None:
    """Run `main` as a whole process, which ends without taking Python and PyTorch apart."""
    status: list[int] = []

    @atexit.register  # before the libraries' own handlers, so that it runs after them
    def end() -> None:
        if status:
            with suppress(OSError):  # Python itself reports what it cannot write
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(status[0])

    try:
        main()
    except SystemExit as stop:
        if isinstance(stop.code, int):
            status.append(stop.code)
        raise
