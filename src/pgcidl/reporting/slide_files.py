"""One predicted slide's folder: its record and, where wanted, its table of tiles and pictures."""

import io
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pgcidl._atomic import write_bytes
from pgcidl._errors import SlideError
from pgcidl._units import Geometry, SlidePx, TilePx
from pgcidl.compute.cache import Cache
from pgcidl.compute.runtime import Runtime
from pgcidl.dataset.cohort import SlideInput
from pgcidl.features.bags import BagFile
from pgcidl.features.file import read_thumbnail
from pgcidl.fine.raster import picture_size, silhouette
from pgcidl.reporting.overview import write_overview
from pgcidl.reporting.regions import write_factor_regions
from pgcidl.reporting.style import factor_colours
from pgcidl.results.slide import SlideResult
from pgcidl.runs.layout import EXAMPLES_FILE, THUMBNAIL_FILE, TILES_FILE, WINDOW_FILE, slide_folder
from pgcidl.runs.run import Run
from pgcidl.runs.slides import write_record, write_tiles
from pgcidl.runs.tissue_types import write_vectors
from pgcidl.settings import MapChoice
from pgcidl.slides.pyramid import Pixels
from pgcidl.slides.reader import THUMBNAIL_PX, SlideReader
from pgcidl.slides.stream import TileFolder, Tiles

EXAMPLE_PX = TilePx(160)


def write_slide(
    run: Run,
    maps: MapChoice,
    result: SlideResult,
    slide: SlideInput,
    file: BagFile,
    runtime: Runtime,
) -> None:
    """Write the folder. `file` has the slide's features, and with them its thumbnail."""
    folder = slide_folder(run.folder, slide.slide_id)
    label = run.target.labels.spelling(slide.row.label)
    is_wanted = maps == "all" or (maps == "errors" and label and result.answer.is_wrong(label))
    if is_wanted and not result.table.empty:
        write_tiles(folder / TILES_FILE, result.table)
        if result.fine:
            result.fine.write(folder, factor_colours(run.target))
        _write_examples(folder, result, slide, file, runtime)
        if result.geometry:
            write_bytes(folder / THUMBNAIL_FILE, thumbnail_jpeg(slide, file, result.coords))
            if result.tile_vectors is not None:
                write_vectors(folder, result.tile_vectors)
            if result.region:
                _write_window(folder, result, pixels_of(slide, runtime.cache, maps))
            write_overview(folder, result, run.target, label)
            write_factor_regions(folder, result, run.target)
    write_record(folder, result)  # last, because it marks the slide as done


def _write_window(folder: Path, result: SlideResult, pixels: Path | None) -> None:
    """Write a region's picture: from the slide, or without that from the slide's thumbnail."""
    assert result.region
    geometry = result.map_geometry
    left, top, right, bottom = window = result.region.window(geometry)
    size = picture_size(result.cropped().map_geometry, THUMBNAIL_PX)
    with Image.open(folder / THUMBNAIL_FILE, formats=["JPEG"]) as thumbnail:
        shares = np.divide(window, (geometry.width_px, geometry.height_px) * 2)
        picture = thumbnail.resize(size, box=tuple(shares * (thumbnail.size * 2)))
    if pixels:
        with suppress(SlideError), SlideReader(pixels) as reader:
            sharp, _ = reader.read_reduced((right - left, bottom - top), size, corner=(left, top))
            picture = Image.fromarray(sharp)
    write_bytes(folder / WINDOW_FILE, jpeg_of(picture))


def _write_examples(
    folder: Path, result: SlideResult, slide: SlideInput, file: BagFile, runtime: Runtime
) -> None:
    with suppress(SlideError):  # a slide that is only drawn must not fail the prediction
        if pixels := pixels_of(slide, runtime.cache, "all"):
            rows = np.array([example.tile for example in result.examples])
            coords = result.coords if result.geometry else None
            if pictures := pictures_of(pixels, file, rows, runtime, coords):
                write_bytes(folder / EXAMPLES_FILE, jpeg_of(Image.fromarray(np.hstack(pictures))))


def pictures_of(
    pixels: Path,
    file: BagFile,
    rows: NDArray[np.int64],
    runtime: Runtime,
    coords: NDArray[np.int64] | None = None,
) -> list[Pixels]:
    """The pixels of these tiles of a feature file. There are none if their places are unknown."""
    geometry = file.header.geometry
    if geometry and not geometry.in_microns:
        if coords is None:
            coords = file.positions(runtime.memory)
        side_px = geometry.side_px
        tiles = Tiles(pixels, side_px, TilePx(min(side_px, EXAMPLE_PX)), True, coords)[rows]
        return list(_without_padding(runtime.worker.read([tiles]).pixels, tiles, geometry))
    if not file.is_own:
        return []
    side_px = SlidePx(TileFolder(pixels).side_px())
    tiles = Tiles(pixels, side_px, EXAMPLE_PX, False, file.read_coords())[rows]
    return list(runtime.worker.read([tiles]).pixels)


def _without_padding(pixels: Pixels, tiles: Tiles, geometry: Geometry) -> Pixels:
    """Whiten what lies beyond the slide's edge. The encoder saw mirrored tissue there."""
    extent = np.array([geometry.width_px, geometry.height_px])
    ends = np.rint((extent - tiles.coords) * tiles.tile_px / tiles.side_px).astype(int)
    pixels = pixels.copy()
    for tile, (right, bottom) in zip(pixels, ends.tolist(), strict=True):
        tile[bottom:] = 255
        tile[:, right:] = 255
    return pixels


def pixels_of(slide: SlideInput, cache: Cache, maps: MapChoice) -> Path | None:
    """The file with an input's pixels. Our own feature file names one, which may have changed."""
    if slide.backdrop or not slide.is_feature_file:
        return slide.backdrop or slide.path
    if maps == "none" or not (slide.features and slide.features.is_own):
        return None  # without maps, it is not worth hashing a whole slide
    named = Path(slide.features.header.source)
    with suppress(OSError, SlideError):
        is_there = named.is_file() or named.is_dir()  # reading a device or a pipe might never end
        if is_there and cache.content_hash(named) == slide.features.header.slide_sha256:
            return named
    return None


def thumbnail_jpeg(slide: SlideInput, file: BagFile, coords: NDArray[np.int64]) -> bytes:
    if file.is_own:
        return read_thumbnail(file.path)
    if slide.backdrop is None:
        assert file.header.geometry
        return jpeg_of(silhouette(file.header.geometry, coords, THUMBNAIL_PX).convert("L"))
    with SlideReader(slide.backdrop) as reader:
        return jpeg_of(Image.fromarray(reader.thumbnail(THUMBNAIL_PX)))


def jpeg_of(image: Image.Image) -> bytes:
    image.save(content := io.BytesIO(), "JPEG", quality=90)
    return content.getvalue()
