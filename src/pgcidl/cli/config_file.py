"""Merging the flags with a TOML settings file, into a workflow's keyword arguments."""

import tomllib
from pathlib import Path
from typing import Any

from pgcidl._console import log
from pgcidl._errors import PgcidlError
from pgcidl._options import Declaration
from pgcidl.settings import COMMANDS


def with_config_file(
    flags: dict[str, Any], config: Path | None, declared: dict[str, Declaration]
) -> dict[str, Any]:
    """The file's settings, overridden by the flags that were given. The workflow checks them."""
    given = {name: value for name, value in flags.items() if value is not None}
    settings = _read_toml(config, declared) if config else {}
    if pairs := given.pop("model_options", None):
        in_file = settings.get("model_options", {})
        if isinstance(in_file, dict):
            given["model_options"] = in_file | dict(map(_split_pair, pairs))
    return settings | given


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
