"""What a slide's outlines or mask say of each place: one of the three factors, or nothing."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely
import tifffile
from numpy.typing import NDArray
from PIL import Image
from shapely.geometry.base import BaseGeometry

from pgcidl._errors import PgcidlError
from pgcidl._images import IMAGE_ERRORS, MAX_UNTILED_PIXELS, check_size, open_image
from pgcidl._names import some_of, spelling_key
from pgcidl._units import Geometry
from pgcidl.outlines.files import read_shapes
from pgcidl.outlines.lesions import CUT_OUT, TUMOUR
from pgcidl.outlines.shapes import Shape, traced

Factors = NDArray[np.int8]
Meanings = Mapping[str, int]  # a mask's value or a class's name -> the factor's index
UNMARKED = -1
_FACTORS = {
    **dict.fromkeys(("tumour", "tumor"), 0),
    "microenvironment": 1,
    **dict.fromkeys(("background", "other", "other tissue"), 2),
}
_USUAL = {
    **_FACTORS,
    **dict.fromkeys(TUMOUR, 0),
    **dict.fromkeys(("stroma", "tumour stroma", "tumor stroma", "immune cells"), 1),
    **dict.fromkeys(("normal", "benign", *CUT_OUT), 2),
    **dict.fromkeys(("ignore*", "region*"), UNMARKED),
}
MASK_SUFFIXES = (".png", ".tif", ".tiff", ".bmp")
_MAX_MASK_PIXELS = 100_000_000  # a pyramid's finest level of at most this size is taken
_SHAPE_TOLERANCE = 0.02
_EXAMPLE = "1=tumour,2=microenvironment,3=background"


def parse_meanings(pairs: Sequence[str] | None) -> Meanings:
    """Read `--mask-values`."""
    meanings: dict[str, int] = {}
    for pair in pairs or ():
        value, _, name = map(spelling_key, pair.rpartition("="))
        value = str(int(value)) if value.isdecimal() else value
        if not value or name not in _FACTORS or value in meanings:
            raise PgcidlError(
                f"--mask-values cannot have {pair!r}. Name each value once: {_EXAMPLE}."
            )
        meanings[value] = _FACTORS[name]
    return meanings


class Marks(ABC):
    @abstractmethod
    def at(self, x: NDArray[np.float64], y: NDArray[np.float64]) -> Factors:
        """The factor's index at these level-0 points, or `UNMARKED`. The two are broadcast."""

    def on_grid(self, x: NDArray[np.float64], y: NDArray[np.float64]) -> Factors:
        """The same at every pair of a `y` (H,) and an `x` (W,): (H, W)."""
        return self.at(x[None], y[:, None])


@dataclass(frozen=True)
class MaskMarks(Marks):
    """The `factors` (H, W) of a mask image, which spans its slide at any size."""

    factors: Factors
    slide: Geometry

    @property
    def _pixel_px(self) -> tuple[float, float]:
        height, width = self.factors.shape
        return self.slide.width_px / width, self.slide.height_px / height

    def at(self, x: NDArray[np.float64], y: NDArray[np.float64]) -> Factors:
        across, down = self._pixel_px
        height, width = self.factors.shape
        rows = (y / down).astype(int)
        columns = (x / across).astype(int)
        found = self.factors[rows.clip(0, height - 1), columns.clip(0, width - 1)]
        return np.where((rows < height) & (columns < width), found, np.int8(UNMARKED))

    def on_grid(self, x: NDArray[np.float64], y: NDArray[np.float64]) -> Factors:
        across, down = self._pixel_px
        bordered = np.pad(self.factors, (0, 1), constant_values=UNMARKED)
        rows = bordered.take((y / down).astype(int), axis=0, mode="clip")
        return rows.take((x / across).astype(int), axis=1, mode="clip")

    @property
    def tumour(self) -> BaseGeometry:
        return traced(self.factors == 0, self._pixel_px)


@dataclass(frozen=True)
class DrawnMarks(Marks):
    """Areas with their factors. A later one covers those before it."""

    areas: Sequence[tuple[BaseGeometry, int]]

    def at(self, x: NDArray[np.float64], y: NDArray[np.float64]) -> Factors:
        x, y = np.broadcast_arrays(x, y)
        found = np.full(y.size, UNMARKED, np.int8)
        order = np.argsort(y, None)
        across, down = x.ravel()[order], y.ravel()[order]
        for area, factor in self.areas:
            left, top, right, bottom = area.bounds
            band = slice(*np.searchsorted(down, [top, bottom]))
            near = band.start + np.flatnonzero((across[band] >= left) & (across[band] <= right))
            shapely.prepare(area)
            found[order[near[shapely.contains_xy(area, across[near], down[near])]]] = factor
        return found.reshape(y.shape)


@dataclass(frozen=True)
class MarksWithin(Marks):
    """The part of a slide's `marks` that lies inside an `outline`."""

    marks: Marks
    outline: BaseGeometry

    def at(self, x: NDArray[np.float64], y: NDArray[np.float64]) -> Factors:
        inside = DrawnMarks([(self.outline, 0)]).at(x, y) == 0
        return np.where(inside, self.marks.at(x, y), np.int8(UNMARKED))


def is_mask(path: Path) -> bool:
    return path.suffix.lower() in MASK_SUFFIXES


def read_mask(path: Path, slide: Geometry, meanings: Meanings) -> MaskMarks:
    values = _mask_values(path, slide)
    numbers = {int(value): factor for value, factor in meanings.items() if value.isdecimal()}
    if not numbers:
        raise PgcidlError(
            f"The mask {path.name} has the values {some_of(map(str, np.unique(values)))}. Say "
            f"what they mean, as in --mask-values {_EXAMPLE}."
        )
    factors = np.full(values.shape, UNMARKED, np.int8)
    for number, factor in numbers.items():
        factors[values == number] = factor
    return MaskMarks(factors, slide)


def meaning_of(shape: Shape, meanings: Meanings) -> int | None:
    """A shape's factor, `UNMARKED` if it is to be ignored, or None if its class is unknown."""
    return {**_USUAL, **meanings}.get(spelling_key(shape.class_name))


def read_marks(
    path: Path,
    slide: Geometry,
    origin: tuple[int, int],
    meanings: Meanings,
    *,
    in_order: bool,
    source: Path,
) -> Marks:
    """Read either kind of file. Of two shapes the smaller counts, or `in_order` the later."""
    if is_mask(path):
        return read_mask(path, slide, meanings)
    areas = []
    unknown = []
    for shape in read_shapes(path, origin, source):
        factor = meaning_of(shape, meanings)
        if shape.area.is_empty or spelling_key(shape.class_name) == "region*":
            continue  # QuPath's Region* only frames the work, while Ignore* hides what is under it
        if factor is not None:
            areas.append((shape.area, factor))
        elif repr(shape.class_name) not in unknown:
            unknown.append(repr(shape.class_name))
    if unknown:
        raise PgcidlError(
            f"{path.name} has outlines of the unknown class {some_of(unknown)}. Say what each "
            "means, as in --mask-values 'Gleason 4=tumour,Glands=background'."
        )
    whole = shapely.box(0, 0, slide.width_px, slide.height_px)
    if areas and not any(whole.intersects(area) for area, _ in areas):
        raise PgcidlError(
            f"The outlines in {path.name} lie outside their slide of {slide.width_px} × "
            f"{slide.height_px} pixels. Check that they are this slide's, in full-resolution "
            "pixels."
        )
    return DrawnMarks(areas if in_order else sorted(areas, key=lambda pair: -pair[0].area))


def open_mask(path: Path, slide: Geometry) -> Image.Image:
    """Decode a mask image, and check that it has the shape of its slide."""
    try:
        image = _large_tiff(path)
        if image is None:
            with open_image(path) as image:
                image.load()
    except (*IMAGE_ERRORS, RuntimeError, MemoryError) as error:
        raise PgcidlError(
            f"The mask {path.name} cannot be read ({error}). Save it as PNG."
        ) from error
    if not _has_shape(image.size, slide.height_px / slide.width_px):
        raise PgcidlError(
            f"The mask {path.name} has {image.width} × {image.height} pixels, not the shape of its "
            f"slide of {slide.width_px} × {slide.height_px}. Check that it is this slide's, and "
            "spans all of it."
        )
    return image


def _has_shape(size: tuple[int, int], aspect: float) -> bool:
    width, height = size
    return abs(width * aspect - height) <= 1 + aspect + _SHAPE_TOLERANCE * height


def _large_tiff(path: Path) -> Image.Image | None:
    """A TIFF that is pyramidal or too large to decode whole, at a bounded size. Otherwise None."""
    if path.suffix.lower() not in (".tif", ".tiff"):
        return None
    with tifffile.TiffFile(path, _multifile=False) as tiff:
        # tifffile takes a level for an image of its own unless the step to it is 2, 3 or 4.
        pages = [level.keyframe for series in tiff.series for level in series.levels]
        full = tiff.pages.first
        reduced = [page for page in pages if _is_level_of(page, full)]
        if not reduced and _pixels(full) <= MAX_UNTILED_PIXELS:
            return None
        levels = sorted([full, *reduced], key=_pixels, reverse=True)
        page = next((level for level in levels if level.size <= _MAX_MASK_PIXELS), levels[-1])
        return Image.fromarray(_thinned(page, path.name))


def _pixels(page: tifffile.TiffPage) -> int:
    return page.imagewidth * page.imagelength


def _is_level_of(page: tifffile.TiffPage, full: tifffile.TiffPage) -> bool:
    """Whether `page` is a smaller copy of `full`, unlike a label or a thumbnail in colour."""
    if (page.dtype, page.samplesperpixel) != (full.dtype, full.samplesperpixel):
        return False
    size = page.imagewidth, page.imagelength
    return _pixels(page) < _pixels(full) and _has_shape(size, full.imagelength / full.imagewidth)


def _thinned(page: tifffile.TiffPage, name: str) -> NDArray[Any]:
    """Every n-th row and column, as many as the limit allows, read a tile or strip at a time."""
    check_size(name, (page.tilewidth or page.imagewidth, page.tilelength or page.rowsperstrip))
    step = math.ceil(math.sqrt(page.size / _MAX_MASK_PIXELS))
    planes, _, height, width, samples = page.shaped
    shape = math.ceil(height / step), math.ceil(width / step), planes, samples
    values = np.zeros(shape, page.dtype)
    for piece, (plane, _, y, x, _), _ in page.segments(maxworkers=1):
        if piece is not None:  # an empty tile need not be stored
            part = piece[0, -y % step : height - y : step, -x % step : width - x : step]
            top, left = math.ceil(y / step), math.ceil(x / step)
            values[top : top + part.shape[0], left : left + part.shape[1], plane] = part
    channels = values.reshape(*shape[:2], -1)
    return channels[..., 0] if page.samplesperpixel == 1 else channels


def _mask_values(path: Path, slide: Geometry) -> NDArray[np.integer]:
    """A mask's number at each of its pixels (H, W). With a palette, that is the index."""
    image = open_mask(path, slide)
    values = np.asarray(image)
    if values.ndim == 2:
        return (values > 0).astype(np.uint8) if image.mode == "1" else values
    if values.shape[2] > 2 and (values[..., :3] != values[..., :1]).any():
        raise PgcidlError(
            f"The mask {path.name} is in colours, which have no one number. Save it as grey "
            "values, or with a palette."
        )
    return values[..., 0]
