"""One predicted slide's folder: its record, and where wanted its table and pictures."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from pgcidl._errors import SlideError
from pgcidl._units import SlidePx
from pgcidl.dataset.classes import as_class
from pgcidl.features.bags import BagFile
from pgcidl.features.cache import Cache
from pgcidl.features.file import read_coords, read_thumbnail
from pgcidl.models.faithfulness import RemovalCurves
from pgcidl.reporting.examples import EXAMPLE_PX, write_example_strip
from pgcidl.reporting.layout import slide_folder
from pgcidl.reporting.overview import write_overview
from pgcidl.reporting.regions import write_factor_regions
from pgcidl.reporting.slide_files import (
    slide_record,
    write_slide_record,
    write_thumbnail,
    write_tile_table,
)
from pgcidl.reporting.slide_map import SlideMap, read_slide_map, stored_slide
from pgcidl.reporting.slide_result import SlideResult
from pgcidl.reporting.tile_raster import silhouette
from pgcidl.slides.reader import THUMBNAIL_PX, SlideReader
from pgcidl.slides.stream import Tiles
from pgcidl.slides.tile_folder import TileFolder
from pgcidl.workflows._arguments import Maps
from pgcidl.workflows._cases import Case
from pgcidl.workflows._runtime import Runtime


def write_slide(
    out: Path,
    case: Case,
    file: BagFile,
    result: SlideResult,
    curves: RemovalCurves,
    maps: Maps,
    runtime: Runtime,
) -> None:
    folder, record = slide_folder(out, case.slide_id), slide_record(result, curves)
    label = as_class(case.row.label, result.classes)
    if maps == "all" or (maps == "errors" and label not in ("", result.prediction)):
        write_tile_table(folder, result)
        stored = stored_slide(record)
        with suppress(SlideError):  # a slide that is only drawn must not fail the prediction
            if tiles := _tiles_to_show(slide_of(case, runtime.cache), file, result):
                rows = np.array([example.tile for example in stored.examples])
                write_example_strip(folder, runtime.worker.read(tiles[rows]))
        if result.header.geometry:
            slide_map = read_slide_map(folder, stored)
            write_thumbnail(folder, _thumbnail(case, file, slide_map))
            write_overview(folder, slide_map, label)
            write_factor_regions(folder, slide_map)
    write_slide_record(folder, record)  # last, because it marks the slide as done


def slide_of(case: Case, cache: Cache, maps: Maps = "all") -> Path | None:
    """The input's pixels. Our own feature file names them, but they may have changed since."""
    if not case.bag or case.slide:
        return case.slide or case.path
    if maps == "none":  # not worth reading a whole slide for
        return None
    named = Path(case.bag.header.source)
    with suppress(OSError, SlideError):
        is_there = named.is_file() or named.is_dir()  # reading a device or a pipe might never end
        if (
            case.bag.is_own
            and is_there
            and cache.content_hash(named) == case.bag.header.slide_sha256
        ):
            return named
    return None


def _tiles_to_show(slide: Path | None, file: BagFile, result: SlideResult) -> Tiles | None:
    geometry = result.header.geometry
    if slide and geometry and result.coords is not None and not geometry.in_microns:
        return Tiles(slide, geometry.side_px, EXAMPLE_PX, True, result.coords)
    if slide and file.is_own:
        side_px = SlidePx(TileFolder(slide).side_px())
        return Tiles(slide, side_px, EXAMPLE_PX, False, read_coords(file.path))
    return None


def _thumbnail(case: Case, file: BagFile, tiles: SlideMap) -> Image.Image:
    if file.is_own:
        return read_thumbnail(file.path)
    if case.slide is None:
        return silhouette(tiles.geometry, tiles.coords, THUMBNAIL_PX)
    with SlideReader(case.slide) as reader:
        return Image.fromarray(reader.thumbnail(THUMBNAIL_PX))
