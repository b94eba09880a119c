"""One slide's features, whichever tool stored them: checked once, then kept, copied or reread."""

import hashlib
import io
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pgcidl._errors import SlideError
from pgcidl._names import is_tensor_file
from pgcidl._units import OTHER_TOOLS_TILING
from pgcidl.compute.cache import changed
from pgcidl.compute.memory import Memory, Stored
from pgcidl.encoders.cell_code import CellCode
from pgcidl.encoders.spec import EMBEDDINGS, EncoderIdentity
from pgcidl.features.arrays import aligned, check_grid, dataset, opened
from pgcidl.features.file import (
    FeatureHeader,
    copy_feature_file,
    is_own,
    read_bag,
    read_cells,
    read_coords,
    read_header,
    read_thumbnail,
    write_feature_file,
)
from pgcidl.features.foreign import FEATURE_KEYS, Foreign, Placed, place_tiles, read_foreign
from pgcidl.formats import entries
from pgcidl.models.training_set import BagSummary, sampled_moments, sampled_rows
from pgcidl.outlines.regions import Region, slide_of

_OWN = "features"
_BLOCK_BYTES = 500  # about what it takes to remember where a bag is stored


@dataclass(frozen=True)
class BagArrays:
    """Features (N, D) and, where positions are known, corners and grid cells (N, 2)."""

    features: NDArray[np.float32 | np.float16]
    coords: NDArray[np.int64] | None = None
    cells: NDArray[np.int64] | None = None

    @classmethod
    def of(cls, bag: Foreign, placed: Placed | None) -> "BagArrays":
        return cls(bag.features, placed.coords, placed.cells) if placed else cls(bag.features)

    def of_tiles(self, rows: NDArray[np.intp]) -> "BagArrays":
        assert self.coords is not None and self.cells is not None
        return BagArrays(self.features[rows], self.coords[rows], self.cells[rows])


def rows_at(coords: NDArray[np.int64], corners: NDArray[np.int64]) -> NDArray[np.intp]:
    """The rows of `coords` (N, 2) that are among the `corners` (M, 2)."""
    return np.flatnonzero(np.isin(coords @ (1, 2**32), corners @ (1, 2**32)))


class Statistics(NamedTuple):
    """What training needs of a slide besides its passes: for standardising, and for the profile."""

    summary: BagSummary
    moments: NDArray[np.float64]


@dataclass(frozen=True)
class BagFile:
    """A checked feature file, ours or another tool's.

    `fingerprint` is its slide's hash, or where that is unknown a hash of its features. `mpp` is
    the scale that another tool's positions are converted by. `last_corner` has their largest x
    and y.
    """

    path: Path
    header: FeatureHeader
    fingerprint: str
    tool: str = _OWN
    mpp: float | None = None
    is_moved: bool = False
    last_corner: tuple[int, int] = (0, 0)
    has_tiles_outside: bool = False
    may_be_embedding: bool = False  # it has one row and no position, and is taken for a tile
    state: tuple[int, ...] = field(default=(), compare=False)  # of the file, when it was checked

    @classmethod
    def own(cls, path: Path) -> "BagFile":
        state = _state(path)
        header = read_header(path)
        content = header.slide_sha256
        fingerprint = header.region.fingerprint(content) if header.region else content
        return cls(path, header, fingerprint, state=state)

    @classmethod
    def checked(cls, path: Path, mpp: float | None, memory: Memory | None = None) -> "BagFile":
        """Open any feature file and check its values, so that a bad one is found early.

        The bag is offered to `memory`. Without one, it will not be used, so our own file is taken
        by its header: its values were checked before they were written.
        """
        if is_own(path):
            found = cls.own(path)
            if memory:
                found.statistics(memory)
            return found
        state = _state(path)
        bag = read_foreign(path)
        placed = place_tiles(bag, mpp)
        tiles, width = bag.features.shape
        header = FeatureHeader(
            encoder=EncoderIdentity.of_other_tool(bag.made_with, width),
            precision="",
            tiling=OTHER_TOOLS_TILING,
            geometry=placed.geometry if placed else None,
            tiles=tiles,
            slide_sha256="",
            source=str(path.absolute()),
            tiles_sha256=hashlib.sha256(placed.coords.tobytes()).hexdigest() if placed else "",
        )
        fingerprint = hashlib.sha256(np.ascontiguousarray(bag.features).data).hexdigest()
        found = cls(path, header, fingerprint, bag.tool, mpp, state=state)
        if tiles == 1 and bag.points is None and not header.encoder.is_embedding:
            found = replace(found, may_be_embedding=True)
        if placed:
            check_grid(path, placed.geometry, placed.coords)
            right, bottom = placed.coords.max(0).tolist()
            is_outside = bag.extent and (right >= bag.extent[0] or bottom >= bag.extent[1])
            found = replace(
                found,
                is_moved=placed.is_moved,
                last_corner=(right, bottom),
                has_tiles_outside=bool(is_outside),
            )
        if memory:
            found._keep(memory, BagArrays.of(bag, placed))
        return found

    @property
    def is_own(self) -> bool:
        return self.tool == _OWN

    def as_embedding(self) -> "BagFile":
        encoder = replace(self.header.encoder, name=EMBEDDINGS + self.header.encoder.name)
        return replace(self, header=replace(self.header, encoder=encoder), may_be_embedding=False)

    def statistics(self, memory: Memory) -> Statistics:
        """The statistics. If the file must be read for them, its arrays are offered to `memory`."""
        known: Statistics | None = memory.get((Statistics, self.path, self.mpp))
        return known or self._keep(memory, self.read(memory))

    def sample(self, memory: Memory) -> NDArray[np.float16]:
        """The features of the tiles at `sampled_rows`."""
        kept: NDArray[np.float16] | None = memory.get((_sample, self.path, self.mpp))
        return _sample(self.read(memory).features) if kept is None else kept

    def positions(self, memory: Memory) -> NDArray[np.int64]:
        """The corners of the tiles of a file that has a geometry."""
        kept = memory.get((self.path, self.mpp))
        coords: NDArray[np.int64] | None = kept[1] if kept else None
        if coords is None:
            coords = read_coords(self.path) if self.is_own else self.read().coords
        assert coords is not None
        return coords

    def _keep(self, memory: Memory, arrays: BagArrays) -> Statistics:
        """Keep the statistics, and the whole bag or else its positions and where to get it from."""
        features = arrays.features
        found = Statistics(BagSummary.of(features), sampled_moments(features))
        key = self.path, self.mpp
        memory.offer((Statistics, *key), found, 2 * found.moments.nbytes, math.inf)
        positions = arrays.coords, arrays.cells
        size = sum(array.nbytes for array in positions if array is not None)
        whole = size + features.nbytes
        if memory.offer(key, (features, *positions), whole, memory.bytes_for_bags):
            return found
        sample = _sample(features)
        memory.offer((_sample, *key), sample, sample.nbytes, memory.bytes_for_samples)
        size += _BLOCK_BYTES
        if memory.used_bytes + size <= memory.budget_bytes:
            try:
                plain = _plain_rows(self.path)
            finally:
                self._check_unchanged()
            if not plain and memory.scratch:  # chunked and compressed files are decoded once
                plain = memory.scratch.copy(features)
            if plain:
                memory.offer(key, (plain, *positions), size, memory.budget_bytes)
        return found

    def read(self, memory: Memory | None = None) -> BagArrays:
        """The arrays, from `memory` or else from the file. They must not be changed."""
        if kept := memory and memory.get((self.path, self.mpp)):
            features, *positions = kept
            features = features if isinstance(features, np.ndarray) else features()
            if features is not None:
                return BagArrays(features, *positions)
        try:
            return self._from_file()
        finally:  # afterwards, as the file may change while it is read
            self._check_unchanged()

    def read_coords(self) -> NDArray[np.int64]:
        """The positions in one of our own files."""
        return read_coords(self.path)

    def read_cells(self) -> CellCode:
        return read_cells(self.path)

    def copy(self, path: Path, header: FeatureHeader) -> None:
        """Write one of our own files under another header."""
        copy_feature_file(self.path, path, header)

    def part(
        self, region: Region, rows: NDArray[np.intp], coords: NDArray[np.int64]
    ) -> "RegionFile":
        """A region's bag, of some `rows` of this file's tiles, which lie at `coords`."""
        header = replace(
            self.header,
            region=region,
            tiles=len(rows),
            tiles_sha256=hashlib.sha256(coords[rows].tobytes()).hexdigest(),
            damaged_tiles=0,  # the file does not say where they, or those left out, lay
            left_out={},
        )
        fingerprint = region.fingerprint(slide_of(self.fingerprint))
        changes: dict[str, Any] = {"header": header, "fingerprint": fingerprint}
        return RegionFile(**entries(self) | changes, whole=self, rows=rows)

    def _from_file(self) -> BagArrays:
        if self.is_own:
            features, coords = read_bag(self.path)
            if geometry := self.header.geometry:
                return BagArrays(features, coords, coords // geometry.side_px)
            return BagArrays(features)
        bag = read_foreign(self.path)
        return BagArrays.of(bag, place_tiles(bag, self.mpp))

    @property
    def _content(self) -> tuple[object, ...]:
        """All that decides the features' values."""
        header = self.header
        pixels = header.tiles_sha256, header.tiling.tile_px, header.tiling.icc, header.stain
        return self.fingerprint, pixels, header.encoder, header.precision

    def _check_unchanged(self) -> None:
        if _state(self.path) == self.state:
            return
        with suppress(SlideError):  # it is gone, or half written
            now = BagFile.checked(self.path, self.mpp)
            if self._content in (now._content, now.as_embedding()._content):
                return
        raise changed(self.path)


@dataclass(frozen=True, kw_only=True)
class RegionFile(BagFile):
    """Some `rows` of the `whole` slide's feature file, which stand for a file of their own."""

    whole: BagFile = field(compare=False)
    rows: NDArray[np.intp] = field(compare=False)

    def statistics(self, memory: Memory) -> Statistics:
        key = Statistics, self.path, self.mpp, self.header.tiles_sha256
        found: Statistics | None = memory.get(key)
        if not found:
            features = self.read(memory).features
            found = Statistics(BagSummary.of(features), sampled_moments(features))
            memory.offer(key, found, 2 * found.moments.nbytes, math.inf)
        return found

    def read(self, memory: Memory | None = None) -> BagArrays:
        if memory:
            self.whole.statistics(memory)  # which keeps the slide's bag for its other regions
        return self.whole.read(memory).of_tiles(self.rows)

    def read_coords(self) -> NDArray[np.int64]:
        return self.whole.read_coords()[self.rows]

    def sample(self, memory: Memory) -> NDArray[np.float16]:
        return _sample(self.read(memory).features)

    def positions(self, memory: Memory) -> NDArray[np.int64]:
        return self.whole.positions(memory)[self.rows]

    def read_cells(self) -> CellCode:
        return self.whole.read_cells().of_tiles(self.rows)

    def copy(self, path: Path, header: FeatureHeader) -> None:
        cells = self.read_cells() if header.cells else None
        header = replace(header, cells=cells.shape if cells else None)
        thumbnail = Image.open(io.BytesIO(read_thumbnail(self.path)))
        features = self.read().features.astype(np.float32, copy=False)
        write_feature_file(path, header, features, self.read_coords(), thumbnail, cells)


def _sample(features: NDArray[Any]) -> NDArray[np.float16]:
    limit = np.finfo(np.float16).max
    return np.asarray(features[sampled_rows(len(features))].clip(-limit, limit), np.float16)


def precision_of(files: Iterable[BagFile]) -> str:
    """The precisions that these files were made in. Another tool's files state none."""
    return " and ".join(sorted({file.header.precision for file in files}))


def _plain_rows(path: Path) -> Stored | None:
    """Where the file has its features as plain rows. Chunked, compressed and `.pt` files do not."""
    if is_tensor_file(path.name):
        return None
    state = _state(path)
    with opened(path) as file:
        stored = dataset(file, next(key for key in FEATURE_KEYS if key in file))
        offset = stored.id.get_offset()
        dtype = stored.dtype
        if offset is None or dtype not in (np.float16, np.float32) or offset % dtype.itemsize:
            return None
        return partial(_read_rows, path, state, offset, dtype, (1, *stored.shape)[-2:])


def _read_rows(
    path: Path, state: tuple[int, ...], offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> NDArray[Any] | None:
    """The array at this offset, unless the file has left its `state`.

    It is not mapped, because copying another file over a mapped one kills the process.
    """
    rows = aligned(shape, dtype)
    with suppress(OSError), path.open("rb") as file:
        file.seek(offset)
        if file.readinto(rows.data) == rows.nbytes and _state(path) == state:
            return rows
    return None


def _state(path: Path) -> tuple[int, ...]:
    """A value that changes if a file is written, replaced or removed, or the cache notes a use."""
    try:
        stat = path.stat()
    except OSError:
        return ()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
