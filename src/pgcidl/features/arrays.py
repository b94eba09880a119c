"""Checks on the arrays in any feature file, made before their memory is asked for."""

import errno
import math
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from pgcidl._errors import SlideError, out_of_memory
from pgcidl._units import MAX_TILES, Geometry
from pgcidl.encoders.spec import MAX_WIDTH

MAX_VALUES = 2_000_000_000
ALIGNMENT = 64  # bytes, as in PyTorch. A matrix product rounds differently at other addresses.
MAX_VALUE = 1e12
_MAX_COORDINATE = 1e8
_MAX_SPAN = 4e6  # pixels: 20 cm at the finest scale
_LEAST_FILLED = 0.01  # of a grid that is larger than a slide's may be
_SPACING_SAMPLE = 1000


@contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    """Turn any failure in reading this file into a `SlideError`."""
    try:
        yield
    except OSError as error:
        if error.errno in (None, errno.EINVAL):  # a parser's own, or a seek past a cut
            raise damaged(path) from error
        cause = f"{path.name} cannot be read ({os.strerror(error.errno)})."
        raise SlideError("unreadable", f"{cause} Check its path and permissions.") from error
    except (
        *(EOFError, RuntimeError, zipfile.BadZipFile, zlib.error),  # of the bytes
        *(LookupError, TypeError, ValueError, AttributeError, OverflowError),  # of the layout
    ) as error:
        raise damaged(path) from error
    except MemoryError as error:
        raise out_of_memory(path.name) from error


@contextmanager
def opened(path: Path) -> Iterator[h5py.File]:
    with reporting_damage(path), ExitStack() as stack:
        try:  # Files never change once renamed into place, and many network drives cannot lock.
            file = h5py.File(path, "r", locking=False)
        except OSError as error:
            if "locking" not in str(error):
                raise
            # The caller has it open with locks. Through a Python file, HDF5 takes it for another.
            file = h5py.File(stack.enter_context(path.open("rb")), "r")
        yield stack.enter_context(file)


def dataset(file: h5py.File, name: str) -> h5py.Dataset:
    """Open a dataset, and refuse one that links to another file, as HDF5 allows."""
    if isinstance(file.get(name, getlink=True), h5py.HardLink):
        found = file[name]
        if not (found.external or found.is_virtual):
            return found
    raise KeyError(name)


def check_shape(path: Path, shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MAX_VALUES or math.prod(shape[:-1]) > MAX_TILES:
        raise SlideError(
            "too_large",
            f"{path.name} is over the limit of {MAX_TILES:,} tiles and {MAX_VALUES:,} values. "
            "Extract it with larger tiles.",
        )


def features_in(path: Path, stored: Any) -> NDArray[np.float32]:
    """Read stored features as a finite (N, D) array with N ≥ 1. A bare vector is one row."""
    shape = stored.shape[1:] if stored.shape[:1] == (1,) and stored.ndim == 3 else stored.shape
    if len(shape) == 1:
        shape = 1, *shape
    if not math.prod(shape):
        raise _unfit(path, "is an empty bag")
    if len(shape) != 2 or stored.dtype.kind not in "fiu":
        raise _unfit(
            path, f"should hold a row of numbers for each tile, not {stored.dtype} {shape}"
        )
    check_shape(path, shape)
    if shape[1] > MAX_WIDTH:
        raise SlideError(
            "too_large",
            f"{path.name} has {shape[1]:,} values for each of {shape[0]:,} tiles, and the limit "
            f"is {MAX_WIDTH:,}. If its tiles are the columns, save it transposed.",
        )
    features = aligned(shape, np.dtype(np.float32))
    if isinstance(stored, h5py.Dataset) and stored.dtype == np.float32:
        stored.read_direct(features.reshape(stored.shape))
    else:
        with np.errstate(over="ignore"):
            features[...] = stored[()]
    largest = np.abs([features.min(), features.max()]).max()
    if not np.isfinite(largest):
        raise _unfit(path, "holds values that are not finite")
    if largest > MAX_VALUE:
        raise _unfit(path, f"holds values of {largest:.0e}, which no encoder gives")
    return features


def aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """An empty array at an address that PyTorch would have chosen."""
    room = np.empty(dtype.itemsize * math.prod(shape) + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, room.data, -room.ctypes.data % ALIGNMENT)


def points_in(path: Path, stored: Any, tiles: int) -> NDArray[np.float64]:
    """Read stored tile positions as an (N, 2) array."""
    if stored.shape not in ((tiles, 2), (1, tiles, 2)) or stored.dtype.kind not in "fiu":
        raise _unfit(path, f"has features of {tiles} tiles, but coords of shape {stored.shape}")
    points = np.array(stored[()], np.float64).reshape(tiles, 2)
    if not np.isfinite(points).all():
        raise _unfit(path, "has coords that lie on no slide")
    if np.abs(points).max() >= _MAX_COORDINATE or np.ptp(points, axis=0).max() > _MAX_SPAN:
        raise _stray(path, points)
    return points


def check_grid(path: Path, geometry: Geometry, coords: NDArray[np.int64]) -> None:
    """Refuse a few tiles that span a huge grid, which a map would have to lay out in full."""
    if math.prod(geometry.grid_shape) > max(MAX_TILES, len(coords) / _LEAST_FILLED):
        raise _stray(path, coords)


def _stray(path: Path, points: NDArray[Any]) -> SlideError:
    distances = np.abs(points - np.quantile(points, 0.5, axis=0, method="lower"))
    x, y = points[distances.max(1).argmax()]
    return _unfit(path, f"has coords that lie on no slide, such as ({x:.9g}, {y:.9g})")


def spacing(points: NDArray[np.float64]) -> float | None:
    """The usual step from a tile to its neighbour."""
    distinct = np.unique(points[:, 0] + 1j * points[:, 1])
    if len(distinct) < 2:
        return None
    points = np.stack([distinct.real, distinct.imag], 1)
    sample = points[:: 1 + len(points) // _SPACING_SAMPLE]
    steps, _ = KDTree(points, balanced_tree=False).query(sample, k=[2], p=np.inf)
    return float(np.percentile(steps, 25, method="nearest"))


def damaged(path: Path) -> SlideError:
    return SlideError(
        "unreadable", f"{path.name} is cut off or is not a feature file. Extract it again."
    )


def _unfit(path: Path, fault: str) -> SlideError:
    return SlideError("bad_features", f"{path.name} {fault}. Extract it again, or leave it out.")
