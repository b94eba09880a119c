"""A nameless file for plain copies of arrays. The system deletes it when the command ends."""

import mmap
import os
import shutil
import tempfile
import threading
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

# A mapping holds its file open, and one step may take hundreds of small bags.
WORTH_MAPPING_BYTES = 2**20


@dataclass(frozen=True)
class Copy:
    """Where an array lies in a scratch file."""

    file: IO[bytes]
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def mapped(self) -> NDArray[Any] | None:
        """The array. None if the file has been given up."""
        if self.file.closed:
            return None
        return map_array(self.file, self.offset, self.dtype, self.shape)


class Scratch:
    """It lies in `folder`, and takes at most half of the room there."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._owner = os.getpid()
        self._lock = threading.Lock()

    def copy(self, array: NDArray[Any]) -> Copy | None:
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

    def _appended(self, array: NDArray[Any]) -> Copy | None:
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        end = self._file.seek(0, os.SEEK_END)
        if end + 2 * array.nbytes > shutil.disk_usage(self._folder).free:
            return None
        offset = self._file.seek(end + -end % mmap.PAGESIZE)
        self._file.write(array.data)
        self._file.flush()
        return Copy(self._file, offset, array.dtype, array.shape)


def map_array(
    file: IO[bytes], offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> NDArray[Any]:
    """An array in a file, which costs far less than reading it. The file may be closed."""
    size = dtype.itemsize * int(np.prod(shape))
    before = offset % mmap.ALLOCATIONGRANULARITY
    access = mmap.ACCESS_COPY  # PyTorch wants to be able to write
    content = mmap.mmap(file.fileno(), before + size, access=access, offset=offset - before)
    array: NDArray[Any] = np.ndarray(shape, dtype, content, before)
    return array if size >= WORTH_MAPPING_BYTES else array.copy()
