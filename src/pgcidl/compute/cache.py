"""The cache: where features and file hashes are kept between runs, and how it is pruned."""

import hashlib
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from pgcidl import formats
from pgcidl._atomic import PARTIAL_FILES, write_text
from pgcidl._errors import PgcidlError, SlideError
from pgcidl.slides.opening import files_of

_KEY = "[0-9a-f]" * 64
_WORTH_REMEMBERING_BYTES = 2**20  # a smaller file is hashed sooner than a note is written


class Cache:
    """The cache in `folder`, or else in $PGCIDL_CACHE or the user's cache folder."""

    def __init__(self, folder: Path | str | None) -> None:
        chosen = folder or os.environ.get("PGCIDL_CACHE") or platformdirs.user_cache_dir("pgcidl")
        self.root = Path(chosen).expanduser()
        self.folder = self.root / f"v{formats.CACHE.version}"

    def content_hash(self, path: Path) -> str:
        """SHA-256 of a slide's bytes, whatever its path. It is read again only if it changes."""
        files = files_of(path)

        def read() -> str:
            hashes = list(map(_file_hash, files))
            return hashes[0] if len(hashes) == 1 else formats.digest(hashes)

        if sum(file.stat().st_size for file in files) < _WORTH_REMEMBERING_BYTES:
            return read()
        state = formats.file_state_key(files)

        def is_true(text: str) -> bool:
            return bool(re.fullmatch(_KEY, text)) and formats.file_state_key(files) == state

        return self.remembered(state, read, is_true)

    def remembered(self, key: str, work: Callable[[], str], is_true: Callable[[str], bool]) -> str:
        """The result of `work`, which is stored under `key` for next time if it `is_true`."""
        memo = self.folder / "hashes" / key
        with suppress(OSError, UnicodeError):
            text = memo.read_text()
            if is_true(text):
                return text
        text = work()
        with suppress(OSError):  # a cache that cannot be written only costs the time
            if is_true(text):
                write_text(memo, text)
        return text

    def feature_path(self, key: str) -> Path:
        return self.folder / "features" / f"{key}.h5"

    @staticmethod
    def note_use(path: Path) -> None:
        """Mark a file as used just now. Many file systems do not keep the time of access."""
        with suppress(PermissionError):  # another user's file, in a shared cache
            os.utime(path)

    @contextmanager
    def in_use(self) -> Iterator[Path]:
        """Block pruning with a new, locked file. The system unlocks it if we are killed."""
        marker = FileLock(self.folder / "running" / uuid.uuid4().hex)
        # Nothing can be pruned from a cache that cannot be written, and feature files need none.
        with suppress(OSError), self._gate():
            marker.acquire()
        try:
            yield Path(marker.lock_file)
        finally:
            if marker.is_locked:
                marker.release()
                Path(marker.lock_file).unlink(missing_ok=True)

    def feature_files(self) -> dict[Path, os.stat_result]:
        """The feature files of all versions of the cache, the last used first."""
        stats = {path: path.stat() for path in self.root.glob(f"v[0-9]*/features/{_KEY}.h5")}
        return dict(sorted(stats.items(), key=lambda entry: -entry[1].st_mtime))

    def prune(self, keep_days: float, keep_bytes: float) -> None:
        """Keep the last used features, as far as both limits allow."""
        with self._gate():
            self._check_unused()
            oldest = time.time() - keep_days * 86400
            total = 0
            for path, stat in self.feature_files().items():
                total += stat.st_size
                if stat.st_mtime < oldest or total > keep_bytes:
                    path.unlink()
            leftovers = [f"features/{PARTIAL_FILES}", f"hashes/{PARTIAL_FILES}"]
            if not self.feature_files():
                leftovers.append(f"hashes/{_KEY}")
            for pattern in leftovers:
                for path in self.root.glob(f"v[0-9]*/{pattern}"):
                    path.unlink()

    def _gate(self) -> FileLock:
        (self.folder / "running").mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / "gate", mode=0o666)

    def _check_unused(self) -> None:
        for marker in (self.folder / "running").iterdir():
            try:
                with FileLock(marker, timeout=0):
                    pass
            except Timeout:
                raise PgcidlError(
                    f"Another pgcidl command is using {self.root}. Prune it once that has ended."
                ) from None
            marker.unlink(missing_ok=True)


def states_of(*paths: Path | None) -> dict[Path, str]:
    """A value for each slide or file, which changes if any file of it is written or replaced."""
    return {path: _state_of(path) for path in paths if path}


@contextmanager
def unchanged(states: Mapping[Path, str]) -> Iterator[None]:
    """Fail the block if a file has left its state by the end. That also explains other errors."""
    try:
        yield
    except Exception:
        _check_states(states)
        raise
    _check_states(states)


def changed(path: Path) -> SlideError:
    cause = "was replaced" if path.exists() else "was removed"
    remedy = "Run it again once the files are final."
    return SlideError("changed", f"{path.name} {cause} while the command ran. {remedy}")


def _check_states(states: Mapping[Path, str]) -> None:
    for path, state in states.items():
        if _state_of(path) != state:
            raise changed(path)


def _state_of(path: Path) -> str:
    try:
        return formats.file_state_key(files_of(path))
    except (OSError, SlideError):  # its reader will say why
        return ""


def _file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
