"""Atomic writes: write, then rename, so that a file is either whole or absent."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL_FILES = f".{'[0-9a-f]' * 32}.partial"  # the pattern of what a killed process leaves


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write to; it becomes `path` if the block succeeds."""
    if not path.parent.is_dir():
        path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        # Without this, a power cut could leave an empty file that a resumed run takes as done.
        with partial.open("rb+", buffering=0) as written:
            os.fsync(written.fileno())
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    # A file name that is not valid Unicode must not cost the whole table it appears in.
    write_bytes(path, text.encode("utf-8", errors="backslashreplace"))
