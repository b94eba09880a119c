"""A slide's pixels for the browser. Only its pyramid is read, never a label or macro image."""

import functools
import io
import math
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from pgcidl._errors import PgcidlError
from pgcidl._units import Geometry
from pgcidl.runs.layout import THUMBNAIL_FILE, slide_folder
from pgcidl.slides.pyramid import Size
from pgcidl.slides.reader import SlideReader
from pgcidl.viewer.catalogue import Finder, Viewed, ViewedRun

TILE_PX = 510
OVERLAP_PX = 1  # with none, OpenSeadragon stretches each tile by a pixel to hide the seams
_OPEN_SLIDES = 3


@dataclass(frozen=True)
class SlideImage:
    """A slide to zoom into, or its stored thumbnail with a `notice` that says why."""

    width: int
    height: int
    mpp: float | None
    pixels: SlideReader | Image.Image
    notice: str = ""

    def tile(self, halvings: int, column: int, row: int) -> bytes:
        """A JPEG tile of the slide reduced by 2 ** `halvings`. One at the edge is cut short."""
        if halvings > max(self.width, self.height).bit_length():
            raise LookupError
        scale = 2**halvings
        left, width = _span(column, math.ceil(self.width / scale))
        top, height = _span(row, math.ceil(self.height / scale))
        extent = width * scale, height * scale
        return self.jpeg((left * scale, top * scale), extent, (width, height))

    def jpeg(self, corner: Size, extent: Size, size: Size) -> bytes:
        """A rectangle of level 0, resized to `size`."""
        if isinstance(self.pixels, SlideReader):
            image = Image.fromarray(self.pixels.read_reduced(extent, size, corner=corner)[0])
        else:
            scale = np.divide(self.pixels.size, (self.width, self.height))
            box = tuple((np.array([corner, np.add(corner, extent)]) * scale).ravel())
            image = self.pixels.transform(
                size, Image.Transform.EXTENT, box, Image.Resampling.BILINEAR, fillcolor="white"
            )
        content = io.BytesIO()
        image.save(content, "JPEG", quality=90, subsampling=0)
        return content.getvalue()


def _span(index: int, limit: int) -> tuple[int, int]:
    """A tile's start and length along an axis of `limit` pixels."""
    start = max(0, index * TILE_PX - OVERLAP_PX)
    end = min(limit, (index + 1) * TILE_PX + OVERLAP_PX)
    if end <= start:
        raise LookupError
    return start, end - start


class SlideImages:
    """The slides by id. The last few stay open, and others close once no request reads them."""

    def __init__(self, runs: list[Viewed], finder: Finder) -> None:
        self._runs = runs
        self._finder = finder
        self._lock = threading.Lock()
        self._opened = functools.lru_cache(_OPEN_SLIDES)(self._open)

    def __getitem__(self, slide_id: str) -> SlideImage:
        with self._lock:
            return self._opened(slide_id)

    def _open(self, slide_id: str) -> SlideImage:
        runs = [run for run in self._runs if slide_id in run.origins.slides]
        if not runs:
            having = next(run for run in self._runs if slide_id in run.rows)
            raise PgcidlError(having.rows[slide_id].message)
        run = min(runs, key=lambda run: not run.gives_maps)
        folder = slide_folder(run.folder, slide_id)
        geometry = run.geometry(slide_id)
        origin = run.origins.slides[slide_id]
        if isinstance(run, ViewedRun) and not run.gives_maps:  # so nothing must line up with it
            reader = SlideReader(self._finder.slide(slide_id, origin))
            return SlideImage(reader.width_px, reader.height_px, run.slides[slide_id].mpp, reader)
        if geometry is None:
            raise PgcidlError("This slide's tiles have no positions, so there is nothing to draw.")
        if geometry.in_microns:
            return _stand_in(
                folder, geometry, "Run the command again with the slide beside its features."
            )
        try:
            reader = SlideReader(self._finder.slide(slide_id, origin))
            size = reader.width_px, reader.height_px
            if origin.path and size != (geometry.width_px, geometry.height_px):
                raise PgcidlError(f"{reader.path} is not the slide that was predicted.")
        except PgcidlError as error:
            return _stand_in(folder, geometry, str(error))
        return SlideImage(*size, geometry.mpp, reader)


def _stand_in(folder: Path, geometry: Geometry, cause: str) -> SlideImage:
    if not (folder / THUMBNAIL_FILE).is_file():
        raise PgcidlError(cause)
    with Image.open(folder / THUMBNAIL_FILE, formats=["JPEG"]) as thumbnail:
        pixels = thumbnail.convert("RGB")
    notice = f"This is only a small picture. {cause}"
    return SlideImage(geometry.width_px, geometry.height_px, geometry.mpp, pixels, notice)
