"""Where one command keeps features: in memory up to a budget, and beyond it in a scratch file."""

import ctypes
import functools
import mmap
import os
import platform
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import psutil
from numpy.typing import NDArray

from pgcidl._launch import control_groups

Stored = Callable[[], NDArray[Any] | None]  # gets an array from its file, unless that is lost

# A mapping holds its file open, and one step may take hundreds of small bags.
WORTH_MAPPING_BYTES = 2**20
_SHARE_OF_MACHINE = 0.5
_SHARE_FOR_BAGS = 0.25  # fitting needs the rest, and the system caches the other bags if it can
_SHARE_WITH_SAMPLES = 0.35  # a few tiles of each of those others save reading them once more
_MALLOC_MB = {-1: 256, -2: 64, -3: 32}  # M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD


class Scratch:
    """A nameless file for plain copies of arrays, which takes at most half of `folder`'s room."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._owner = os.getpid()
        self._lock = threading.Lock()

    def copy(self, array: NDArray[Any]) -> Stored | None:
        """Write the array, if there is room. A fork would write over the others' arrays."""
        with self._lock:
            if os.getpid() != self._owner or (self._file and self._file.closed):
                return None
            try:
                return self._appended(array)
            except OSError:  # over a quota, perhaps: the run's own files need the room
                if self._file:
                    self._file.raw.close()  # type: ignore[attr-defined]
                return None

    def _appended(self, array: NDArray[Any]) -> Stored | None:
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        end = self._file.seek(0, os.SEEK_END)
        if end + 2 * array.nbytes > shutil.disk_usage(self._folder).free:
            return None
        offset = self._file.seek(end + -end % mmap.PAGESIZE)  # the start of the next page
        self._file.write(array.data)
        self._file.flush()
        return functools.partial(_map_array, self._file, offset, array.dtype, array.shape)


class Memory:
    """Values by key. The first that fit the budget stay, and later ones are turned away.

    Nothing is evicted, because every pass reads all bags: each would be dropped before its turn.
    What is turned away and is slow to read again can go to the `scratch` file.
    """

    def __init__(self, budget_bytes: float, scratch: Scratch | None = None) -> None:
        self.budget_bytes = budget_bytes
        self.bytes_for_bags = _SHARE_FOR_BAGS * budget_bytes
        self.bytes_for_samples = _SHARE_WITH_SAMPLES * budget_bytes
        self.used_bytes = 0
        self.scratch = scratch
        self._values: dict[Hashable, Any] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        return self._values.get(key)

    def offer(self, key: Hashable, value: object, size_bytes: int, limit_bytes: float) -> bool:
        """Keep the value if all then stay within this limit, and say whether they do."""
        with self._lock:
            fits = self.used_bytes + size_bytes <= limit_bytes
            if fits:
                self._values[key] = value
                self.used_bytes += size_bytes
        return fits

    def room_for(self, size_bytes: int) -> int:
        """How many jobs of this size fit the rest of the budget. One must run in any case."""
        return max(1, int(min(self.budget_bytes - self.used_bytes, 2**62) // size_bytes))


@functools.cache
def reuse_freed_memory() -> None:
    """Make glibc keep freed arrays. Page faults would otherwise take an eighth of the time."""
    if platform.libc_ver()[0] == "glibc":
        for setting, size in _MALLOC_MB.items():
            ctypes.CDLL(None).mallopt(setting, size * 2**20)


def default_budget() -> float:
    """Half of the free memory, or of the limit of a container or a cluster's job."""
    return _SHARE_OF_MACHINE * min([psutil.virtual_memory().available, *_group_limits()])


def _group_limits() -> Iterator[int]:
    for group in control_groups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # no such file, or "max"
                yield int((group / name).read_text())


def _map_array(
    file: IO[bytes], offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> NDArray[Any] | None:
    """An array in a file, which costs far less than reading it, and outlives the file's closing."""
    if file.closed:  # a scratch file that has been given up
        return None
    size = dtype.itemsize * int(np.prod(shape))
    before = offset % mmap.ALLOCATIONGRANULARITY
    access = mmap.ACCESS_COPY  # PyTorch wants to be able to write
    content = mmap.mmap(file.fileno(), before + size, access=access, offset=offset - before)
    array: NDArray[Any] = np.ndarray(shape, dtype, content, before)
    return array if size >= WORTH_MAPPING_BYTES else array.copy()
