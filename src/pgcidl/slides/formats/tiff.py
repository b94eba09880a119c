"""Reading TIFFs that OpenSlide refuses or misreads: strips, sub-IFDs, OME and other codecs."""

import math
import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from defusedxml import ElementTree
from PIL import Image
from tifffile import COMPRESSION, PHOTOMETRIC

from pgcidl.slides.formats.scenes import Scenes, StoredImage
from pgcidl.slides.formats.tiff_level import TiffLevel, misstated_jpeg
from pgcidl.slides.pyramid import Point, Pyramid, Size

_MICRONS_IN = {
    **dict.fromkeys(("µm", "μm", "um", "micron", "microns", r"\u00b5m"), 1.0),
    **{"pm": 1e-6, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6, "in": 25400.0, "inch": 25400.0},
}
_TAG_UNITS = {2: "in", 3: "cm", 4: "mm", 5: "um"}


def misleads_openslide(path: Path) -> bool:
    """Whether a tiled TIFF has levels, a scale, colours or images that OpenSlide would miss."""
    with tifffile.TiffFile(path, _multifile=False) as tiff:
        page = tiff.pages.first
        if page.is_ome or page.is_imagej or page.subifds or page.bitspersample != 8:
            return True
        if page.samplesperpixel != 3 or page.planarconfig != 1 or misstated_jpeg(page):
            return True
        is_jpeg = page.compression == COMPRESSION.JPEG and page.photometric == PHOTOMETRIC.YCBCR
        if page.photometric != PHOTOMETRIC.RGB and not is_jpeg:
            return True
        levels = {level.keyframe.shape for level in tiff.series[0].levels[1:]}
        others = [other.aspage() for other in tiff.pages[1:]]
        return any(p.is_tiled and not p.is_reduced and p.shape not in levels for p in others)


def open_tiff(path: Path) -> Pyramid:
    # With _multifile, an OME file's metadata could name other files to open.
    tiff = tifffile.TiffFile(path, _multifile=False)

    def described(series: tifffile.TiffPageSeries) -> StoredImage:
        def planes() -> list[Pyramid]:
            by_plane = zip(*map(_pages_by_plane, series.levels), strict=True)
            return [TiffPyramid(path.name, pages) for pages in by_plane]

        page = series.keyframe
        name = series.name if tiff.is_ome else page.description.partition("|")[0][-40:]
        size = page.imagewidth, page.imagelength
        return StoredImage(name, size, _stated_mpp(tiff, page), planes)

    try:
        if tiff.ome_metadata:  # refuses entities, before tifffile would expand them
            ElementTree.fromstring(tiff.ome_metadata)
        tiff.filehandle.set_lock(True)
        if not tiff.series:
            raise ValueError("it holds no image")
        scans = tiff.series
        if not tiff.is_ome:  # a scanner's label and macro are in strips, beside a tiled scan
            scans = [series for series in scans if series.keyframe.is_tiled] or scans
            scans = [series for series in scans if not series.keyframe.is_reduced] or scans
        return Scenes("ome-tiff" if tiff.is_ome else "tiff", [*map(described, scans)], tiff.close)
    except Exception:
        tiff.close()
        raise


class TiffPyramid(Pyramid):
    """One plane of one image in a TIFF, from the `pages` of each of its levels."""

    def __init__(self, name: str, pages: Sequence[list[Any]]) -> None:
        self._levels = [TiffLevel(name, level_pages) for level_pages in pages]
        super().__init__([level.size for level in self._levels])
        self._colours = self._levels[-1].colours()
        self.reading = self._colours.correction
        self.icc_profile = self._levels[0].page.iccprofile

    def region(self, level: int, corner: Point, size: Size) -> Image.Image:
        source = self._levels[level]
        left, top = corner
        width, height = source.piece_size
        columns, rows = source.grid
        across = range(max(0, left // width), min(columns, math.ceil((left + size[0]) / width)))
        down = range(max(0, top // height), min(rows, math.ceil((top + size[1]) / height)))
        image = Image.new("RGB", size, "white")
        for column, row in product(across, down):
            if piece := source.piece(column, row, self._colours):
                image.paste(piece, (column * width - left, row * height - top))
        return image

    def block(self, level: int) -> Size:
        """Read wide strips whole, so that each is decoded once."""
        width = self._levels[level].piece_size[0]
        usual = super().block(level)
        return (width, max(1, math.prod(usual) // width)) if width > usual[0] else usual

    def close(self) -> None:
        for level in self._levels:
            level.piece.cache_clear()


def _stated_mpp(tiff: tifffile.TiffFile, page: tifffile.TiffPage) -> tuple[float, float] | None:
    """The full-size `page`'s µm/px across and down, from OME, Aperio, ImageJ or TIFF tags."""
    stated = _ome_mpp(tiff.ome_metadata, page) if tiff.ome_metadata else None
    if stated:
        return stated
    if aperio := re.match(r"Aperio.*\| *MPP *= *(\d+(?:[.,]\d+)?)", page.description, re.DOTALL):
        mpp = float(aperio[1].replace(",", "."))
        return mpp, mpp
    unit = (tiff.imagej_metadata or {}).get("unit") or _TAG_UNITS.get(page.resolutionunit, "")
    microns = _MICRONS_IN.get(str(unit).lower())
    if not microns or "XResolution" not in page.tags or not all(page.resolution):
        return None
    across, down = page.resolution
    return microns / across, microns / down


def _ome_mpp(xml: str, page: tifffile.TiffPage) -> tuple[float, float] | None:
    size = str(page.imagewidth), str(page.imagelength)
    for pixels in ElementTree.fromstring(xml).iterfind(".//{*}Pixels"):
        if (pixels.get("SizeX"), pixels.get("SizeY")) == size:
            x, y = (_ome_microns(pixels, f"PhysicalSize{axis}") for axis in "XY")
            return (x, y) if x and y else None
    return None


def _ome_microns(pixels: Any, name: str) -> float:
    return float(pixels.get(name, 0)) * _MICRONS_IN.get(pixels.get(f"{name}Unit", "µm"), 0)


def _pages_by_plane(series: tifffile.TiffPageSeries) -> list[list[Any]]:
    """List one level's pages for each plane: one page, or one for each RGB channel."""
    if any(page is None for page in series.pages):
        raise ValueError("its pixels are in other files")
    pages = np.fromiter(series.pages, object)
    page = series.keyframe
    shape = series.shape[: -page.ndim]
    has_channel_pages = page.samplesperpixel == 1 and series.sizes.get("channel") == 3
    if has_channel_pages and math.prod(shape) == len(pages):
        channel_axis = series.axes[: -page.ndim].index("C")
        return np.moveaxis(pages.reshape(shape), channel_axis, -1).reshape(-1, 3).tolist()
    return pages[:, None].tolist()
