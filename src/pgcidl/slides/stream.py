"""Reading the tiles of a slide or a tile folder in batches, never all at once."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pgcidl._errors import SlideError
from pgcidl._images import IMAGE_ERRORS, open_image
from pgcidl._names import TILE_SUFFIXES
from pgcidl._units import SlidePx, StainMethod, TilePx
from pgcidl.slides.colour import StainMap, fit_stain, to_srgb
from pgcidl.slides.opening import files_of
from pgcidl.slides.pyramid import Pixels, on_glass
from pgcidl.slides.reader import SlideReader, check_damage, damaged

_STAIN_TILES = 64


@dataclass(frozen=True, eq=False)
class Tiles:
    """Tiles to read from one slide, given by their top-left corners (N, 2) in level-0 pixels.

    The tiles of a tile folder are not `placed`: their x is the image's number.
    """

    path: Path
    side_px: SlidePx
    tile_px: TilePx
    placed: bool
    coords: NDArray[np.int64]
    stain: StainMap | None = None
    icc: bool = False

    @property
    def cells(self) -> NDArray[np.int64] | None:
        return self.coords // self.side_px if self.placed else None

    def __len__(self) -> int:
        return len(self.coords)

    def __getitem__(self, rows: slice | NDArray[np.int64]) -> "Tiles":
        return replace(self, coords=self.coords[rows])


class TileFolder:
    """A folder of images that are one slide's tiles, numbered in the order of their names."""

    def __init__(self, path: Path) -> None:
        self._name = path.name
        self._files = [file for file in files_of(path) if file.suffix.lower() in TILE_SUFFIXES]

    def __len__(self) -> int:
        return len(self._files)

    def side_px(self) -> SlidePx:
        """The tile size: the longest side in a sample, as tiles at a slide's edge may be cut."""
        sides = []
        for file in self._files[:: 1 + len(self) // 8]:
            with suppress(*IMAGE_ERRORS), open_image(file) as image:
                sides.append(max(image.size))
        if not sides:
            raise damaged(self._name, "its images cannot be opened")
        return SlidePx(max(sides))

    def read(self, index: int, side_px: SlidePx, tile_px: TilePx, icc: bool = False) -> Pixels:
        """Read one image at `tile_px`. A small one is padded with white, to keep its scale."""
        if index >= len(self):
            raise damaged(self._name, "some of its images are gone")
        try:
            with open_image(self._files[index]) as image:
                longest = max(side_px, *image.size)
                tile = Image.new("RGB", (longest, longest), "white")
                tile.paste(on_glass(image))
        except IMAGE_ERRORS as error:
            raise damaged(self._name, f"{self._files[index].name}: {error}") from error
        convert = to_srgb(image.info.get("icc_profile") if icc else None, self._name)
        return convert(np.asarray(tile.resize((tile_px, tile_px), Image.Resampling.BICUBIC)))


@contextmanager
def batch_reader(tiles: Tiles) -> Iterator[Callable[[slice], Pixels]]:
    """Yield a thread-safe function that reads a slice of the tiles as (B, P, P, 3) RGB bytes."""
    with _reading(tiles) as read:

        def read_rows(rows: slice) -> Pixels:
            pixels = np.stack([read(x, y) for x, y in tiles.coords[rows].tolist()])
            return tiles.stain(pixels) if tiles.stain else pixels

        yield read_rows


def tile_batches(tiles: Tiles, batch_size: int, workers: int) -> Iterator[Pixels]:
    """Yield batches of (B, P, P, 3) RGB bytes in order, read ahead by `workers` threads."""
    with batch_reader(tiles) as read, ThreadPoolExecutor(workers) as pool:
        ahead: deque[Future[Pixels]] = deque()
        for start in range(0, len(tiles), batch_size):
            ahead.append(pool.submit(read, slice(start, start + batch_size)))
            if len(ahead) > workers:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def among(parts: Sequence[Tiles], rows: NDArray[np.int64]) -> Iterator[tuple[Tiles, slice]]:
    """Split sorted `rows` of joined slides by slide: yield its tiles and its slice of `rows`."""
    start = 0
    for part in parts:
        place = slice(*np.searchsorted(rows, [start, start + len(part)]).tolist())
        if place.start < place.stop:
            yield part[rows[place] - start], place
        start += len(part)


def stain_of(tiles: Tiles, method: StainMethod) -> StainMap:
    """Fit the stain normalisation to a sample of tiles from all over the slide."""
    rows = np.linspace(0, len(tiles) - 1, min(len(tiles), _STAIN_TILES)).astype(np.int64)
    sample = []
    with _reading(tiles) as read:
        for x, y in tiles.coords[rows].tolist():
            with suppress(SlideError):  # encoding counts the damage
                sample.append(read(x, y))
    return fit_stain(method, np.array(sample, np.uint8))


def undamaged(tiles: Tiles, lost_before: int) -> Tiles:
    """Return the tiles that can be read, or raise as soon as too many are damaged."""
    rows = []
    lost = lost_before
    with _reading(tiles) as read:
        for row, (x, y) in enumerate(tiles.coords.tolist()):
            try:
                read(x, y)
                rows.append(row)
            except SlideError:
                lost += 1
                check_damage(tiles.path.name, lost, len(tiles) + lost_before)
    return tiles[np.array(rows, np.int64)]


@contextmanager
def _reading(tiles: Tiles) -> Iterator[Callable[[int, int], Pixels]]:
    """Yield a function that reads the tile at (x, y), before any stain normalisation."""
    if tiles.placed:
        with SlideReader(tiles.path) as reader:
            convert = to_srgb(reader.icc_profile if tiles.icc else None, tiles.path.name)
            yield lambda x, y: convert(reader.read_tile((x, y), tiles.side_px, tiles.tile_px))
    else:
        folder = TileFolder(tiles.path)
        yield lambda x, y: folder.read(x, tiles.side_px, tiles.tile_px, tiles.icc)
