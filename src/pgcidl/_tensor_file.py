"""Tensors with a versioned JSON record, in one safetensors file."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from safetensors import SafetensorError, safe_open

from pgcidl._atomic import atomic_path
from pgcidl._errors import PgcidlError
from pgcidl.formats import Format

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
_RECORD = "pgcidl"


def write_tensors(path: Path, tensors: Mapping[str, "Tensor"], record: Any, stored: Format) -> None:
    from safetensors.torch import save_file

    text = stored.dumps(dataclasses.asdict(record))
    plain = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    with atomic_path(path) as partial:
        try:
            save_file(plain, partial, metadata={_RECORD: text})
        except SafetensorError as error:  # how it reports a full disk
            raise OSError(f"{path} cannot be written ({error})") from error


def read_tensor_record(path: Path, kind: type[T], stored: Format, what: str) -> T:
    """Read the record alone, without the tensors and without importing PyTorch."""
    try:
        with safe_open(path, "numpy") as file:
            text = (file.metadata() or {}).get(_RECORD)
    except SafetensorError as error:
        raise PgcidlError(f"{path} is damaged ({error}). Restore it, or make it again.") from error
    if text is None:
        raise PgcidlError(f"{path} is not {what} that pgcidl wrote. Check the path.")
    return stored.parse(text, kind, path)
