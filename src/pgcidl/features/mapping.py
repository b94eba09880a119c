"""Mapping a checked file's features into memory, which costs far less than reading them again."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgcidl._names import is_tensor_file
from pgcidl.compute.scratch import map_array
from pgcidl.features import arrays
from pgcidl.features.foreign import FEATURE_KEYS


@dataclass(frozen=True)
class Block:
    """Where an HDF5 file has its features as plain rows of floats. `state` is the file's then."""

    path: Path
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    state: tuple[int, ...]

    @classmethod
    def find(cls, path: Path) -> "Block | None":
        """None if they are stored in another way: in chunks, compressed, or in a `.pt` file."""
        if is_tensor_file(path.name):
            return None
        with arrays.opened(path) as file:
            stored = arrays.dataset(file, next(key for key in FEATURE_KEYS if key in file))
            offset, dtype = stored.id.get_offset(), stored.dtype
            if offset is None or dtype not in (np.float16, np.float32) or offset % dtype.itemsize:
                return None
            return cls(path, offset, dtype, stored.shape[-2:], state_of(path.stat()))

    def mapped(self) -> NDArray[Any] | None:
        """The features, for as long as the array lives. None if the file has changed."""
        with arrays.reporting_damage(self.path), self.path.open("rb") as file:
            if state_of(os.fstat(file.fileno())) != self.state:
                return None
            return map_array(file, self.offset, self.dtype, self.shape)


def state_of(stat: os.stat_result) -> tuple[int, ...]:
    """It changes when a file is replaced or written, and also when the cache notes a use."""
    return stat.st_ino, stat.st_size, stat.st_mtime_ns
