"""One predicted slide's folder: its record and, where wanted, its table of tiles and pictures."""

import io
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from pgcidl._atomic import write_bytes
from pgcidl._errors import SlideError
from pgcidl._units import SlidePx, TilePx
from pgcidl.compute.cache import Cache
from pgcidl.compute.runtime import Runtime
from pgcidl.dataset.cohort import SlideInput
from pgcidl.features.bags import BagFile
from pgcidl.features.file import read_coords, read_thumbnail
from pgcidl.fine.raster import silhouette
from pgcidl.reporting.overview import write_overview
from pgcidl.reporting.regions import write_factor_regions
from pgcidl.reporting.style import factor_colours
from pgcidl.results.slide import SlideResult
from pgcidl.runs.layout import EXAMPLES_FILE, THUMBNAIL_FILE, TILES_FILE, slide_folder
from pgcidl.runs.run import Run
from pgcidl.runs.slides import write_record, write_tiles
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
    if maps == "all" or (maps == "errors" and label and result.answer.is_wrong(label)):
        write_tiles(folder / TILES_FILE, result.table)
        if result.fine:
            result.fine.write(folder, factor_colours(run.target))
        _write_examples(folder, result, slide, file, runtime)
        if result.geometry:
            write_bytes(folder / THUMBNAIL_FILE, thumbnail_jpeg(result, slide, file))
            write_overview(folder, result, run.target, label)
            write_factor_regions(folder, result, run.target)
    write_record(folder, result)  # last, because it marks the slide as done


def _write_examples(
    folder: Path, result: SlideResult, slide: SlideInput, file: BagFile, runtime: Runtime
) -> None:
    with suppress(SlideError):  # a slide that is only drawn must not fail the prediction
        if tiles := _tiles_to_show(pixels_of(slide, runtime.cache, "all"), file, result):
            examples = tiles[np.array([example.tile for example in result.examples])]
            strip = _without_padding(runtime.worker.read([examples]).pixels, examples, result)
            write_bytes(folder / EXAMPLES_FILE, _jpeg(Image.fromarray(np.hstack(list(strip)))))


def _without_padding(pixels: Pixels, tiles: Tiles, result: SlideResult) -> Pixels:
    """Whiten what lies beyond the slide's edge. The encoder saw mirrored tissue there."""
    if not (tiles.placed and result.geometry):
        return pixels
    extent = np.array([result.geometry.width_px, result.geometry.height_px])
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


def _tiles_to_show(pixels: Path | None, file: BagFile, result: SlideResult) -> Tiles | None:
    if pixels and result.geometry and not result.in_microns:
        side_px = result.geometry.side_px
        return Tiles(pixels, side_px, TilePx(min(side_px, EXAMPLE_PX)), True, result.coords)
    if pixels and file.is_own:
        side_px = SlidePx(TileFolder(pixels).side_px())
        return Tiles(pixels, side_px, EXAMPLE_PX, False, read_coords(file.path))
    return None


def thumbnail_jpeg(result: SlideResult, slide: SlideInput, file: BagFile) -> bytes:
    if file.is_own:
        return read_thumbnail(file.path)
    if slide.backdrop is None:
        return _jpeg(silhouette(result.map_geometry, result.coords, THUMBNAIL_PX).convert("L"))
    with SlideReader(slide.backdrop) as reader:
        return _jpeg(Image.fromarray(reader.thumbnail(THUMBNAIL_PX)))


def _jpeg(image: Image.Image) -> bytes:
    image.save(content := io.BytesIO(), "JPEG", quality=90)
    return content.getvalue()
