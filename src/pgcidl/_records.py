"""Versioned JSON files."""

import functools
import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from pgcidl._atomic import write_text
from pgcidl._errors import PgcidlError

T = TypeVar("T")
_adapter: Any = functools.cache(TypeAdapter)  # building one takes longer than reading a file


def write_json(path: Path, content: dict[str, Any], version: int) -> None:
    write_text(path, json.dumps({"format": version, **content}, indent=2, allow_nan=False) + "\n")


def as_record(content: Any, kind: type[T]) -> T:
    return _adapter(kind).validate_python(content)


def parse_record(text: str | bytes, kind: type[T], version: int, source: Path) -> T:
    """Read JSON into the dataclass `kind`, refusing a format newer than `version`."""
    try:
        content = json.loads(text)
        if content["format"] > version:
            raise PgcidlError(
                f"{source} has format {content['format']}, and this pgcidl reads up to {version}. "
                "Upgrade pgcidl."
            )
        return as_record(content, kind)
    except (ValueError, KeyError, TypeError, ValidationError) as error:
        raise PgcidlError(
            f"{source} is damaged or was not written by pgcidl. Restore it, or make it again."
        ) from error


def read_record(path: Path, kind: type[T], version: int) -> T:
    return parse_record(path.read_bytes(), kind, version, path)
