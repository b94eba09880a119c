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

from pgcidl.slides.formats.scenes import Scenes, StoredImage
from pgcidl.slides.formats.tiff_level import JPEG, RGB, YCBCR, Level, misstated_jpeg
from pgcidl.slides.pyramid import Pyramid, Size, downsamples

_ICC = 34675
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
        is_plain = page.samplesperpixel == 3 and page.planarconfig == 1 and not misstated_jpeg(page)
        is_plain &= page.photometric == RGB or (page.compression, page.photometric) == (JPEG, YCBCR)
        others = [
            p for p in (own.aspage() for own in tiff.pages[1:]) if p.is_tiled and not p.is_reduced
        ]
        shapes = {level.keyframe.shape for level in tiff.series[0].levels[1:]}
        return not is_plain or any(other.shape not in shapes for other in others)


def open_tiff(path: Path) -> Pyramid:
    # With _multifile, an OME file's metadata could name other files to open.
    tiff = tifffile.TiffFile(path, _multifile=False)

    def described(series: tifffile.TiffPageSeries) -> StoredImage:
        def planes() -> list[Pyramid]:
            levels = zip(*map(_pages_by_plane, series.levels), strict=True)
            return [TiffPyramid(path.name, pages) for pages in levels]

        page = series.keyframe
        name = series.name if tiff.is_ome else page.description.partition("|")[0][-40:]
        return StoredImage(
            name, (page.imagewidth, page.imagelength), _stated_mpp(tiff, page), planes
        )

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
        self._levels = [Level(name, own) for own in pages]
        colours = self._levels[-1].colours()
        for level in self._levels:
            level.use(colours)
        self.reading, self.icc_profile = colours.correction, self._levels[0].page.tags.valueof(_ICC)
        self.sizes = [level.size for level in self._levels]
        self.factors = downsamples(self.sizes)

    def region(self, level: int, corner: tuple[int, int], size: Size) -> Image.Image:
        image, source = Image.new("RGB", size, "white"), self._levels[level]
        (left, top), (width, height), (columns, rows) = corner, source.piece_size, source.grid
        across = range(max(0, left // width), min(columns, math.ceil((left + size[0]) / width)))
        down = range(max(0, top // height), min(rows, math.ceil((top + size[1]) / height)))
        for column, row in product(across, down):
            if (piece := source.piece(column, row)) is not None:
                image.paste(piece, (column * width - left, row * height - top))
        return image

    def block(self, level: int) -> Size:
        """Read wide strips whole, so that each is decoded once."""
        width, usual = self._levels[level].piece_size[0], super().block(level)
        return (width, max(1, math.prod(usual) // width)) if width > usual[0] else usual

    def close(self) -> None:
        for level in self._levels:
            level.piece.cache_clear()


def _stated_mpp(tiff: tifffile.TiffFile, page: tifffile.TiffPage) -> tuple[float, float] | None:
    """The full-size `page`'s µm/px across and down, from OME, Aperio, ImageJ or TIFF tags."""
    if tiff.ome_metadata and (found := _ome_mpp(tiff.ome_metadata, page)):
        return found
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
            x, y = (
                float(pixels.get(f"PhysicalSize{axis}", 0))
                * _MICRONS_IN.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), 0)
                for axis in "XY"
            )
            return (x, y) if x and y else None
    return None


def _pages_by_plane(series: tifffile.TiffPageSeries) -> list[list[Any]]:
    """List one level's pages for each plane: one page, or one for each RGB channel."""
    page, pages = series.keyframe, np.empty(len(series.pages), object)
    for number, own in enumerate(series.pages):
        if own is None:
            raise ValueError("its pixels are in other files")
        pages[number] = own
    axes, shape = series.axes[: -page.ndim], series.shape[: -page.ndim]
    if (
        page.samplesperpixel == 1
        and series.sizes.get("channel") == 3
        and math.prod(shape) == len(pages)
    ):
        return np.moveaxis(pages.reshape(shape), axes.index("C"), -1).reshape(-1, 3).tolist()
    return pages[:, None].tolist()
