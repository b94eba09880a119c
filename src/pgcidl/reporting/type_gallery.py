"""Pictures of the tissue types: typical tiles from many patients, and a slide's map of them."""

import io
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor

from pgcidl._atomic import write_bytes
from pgcidl._errors import SlideError
from pgcidl._units import Geometry
from pgcidl.compute.runtime import Runtime
from pgcidl.dataset.tile_sample import TileSample
from pgcidl.features.tissue_types import TissueTypes, Typed
from pgcidl.fine.raster import tile_raster
from pgcidl.reporting.slide_files import EXAMPLE_PX, jpeg_of, pictures_of, pixels_of
from pgcidl.reporting.style import TYPE_COLOURS
from pgcidl.runs.layout import TYPE_MAP_FILE
from pgcidl.runs.tissue_types import Gallery, gallery_picture, write_gallery_index
from pgcidl.slides.pyramid import Pixels

_GALLERY_TILES = 8
_MAP_PX = 360


def write_gallery(folder: Path, types: TissueTypes, sample: TileSample, runtime: Runtime) -> None:
    """Write a strip of each type's tiles. Each slide is opened once, for all the types."""
    typed = types.of(sample.features)
    patients = sample.numbered("patient")
    chosen = [_typical(typed, patients, number) for number in range(1, types.count + 1)]
    by_slide = defaultdict(list)
    for tile in sorted(tile for tiles in chosen for tile in tiles):
        by_slide[sample.slide_of[tile]].append(tile)
    pictures: dict[int, Pixels] = {}
    for index, tiles in by_slide.items():
        slide = sample.slides[index]
        assert slide.features
        with suppress(SlideError):  # a slide that is only drawn must not fail the command
            if pixels := pixels_of(slide, runtime.cache, "all"):
                found = pictures_of(pixels, slide.features, sample.rows[tiles], runtime)
                pictures |= dict(zip(tiles, found, strict=False))
    shown = [[tile for tile in tiles if tile in pictures] for tiles in chosen]
    for number, tiles in enumerate(shown, 1):
        if tiles:
            strip = Image.new("RGB", (len(tiles) * EXAMPLE_PX, EXAMPLE_PX))
            for place, tile in enumerate(tiles):
                picture = Image.fromarray(pictures[tile]).resize((EXAMPLE_PX, EXAMPLE_PX))
                strip.paste(picture, (place * EXAMPLE_PX, 0))
            write_bytes(gallery_picture(folder, number), jpeg_of(strip))
    ids = [[sample.slides[sample.slide_of[tile]].slide_id for tile in tiles] for tiles in shown]
    write_gallery_index(folder, Gallery(ids))


def _typical(typed: Typed, patients: NDArray[np.int64], number: int) -> list[int]:
    """The tile nearest the type's centre, of patients drawn by how much of the type they have."""
    tiles = np.flatnonzero(typed.types == number)
    if not len(tiles):
        return []
    tiles = tiles[np.argsort(typed.distances[tiles], kind="stable")]
    _, firsts, counts = np.unique(patients[tiles], return_index=True, return_counts=True)
    size = min(_GALLERY_TILES, len(firsts))
    drawn = np.random.default_rng(number).choice(firsts, size, False, counts / counts.sum())
    return tiles[np.sort(drawn)].tolist()


def write_type_map(
    slide_folder: Path, geometry: Geometry, coords: NDArray[np.int64], types: NDArray[np.int64]
) -> None:
    """A small picture in which each tile has its type's colour, on white."""
    tiles = tile_raster(geometry, coords, _MAP_PX)
    picture = Image.fromarray(np.where(tiles < 0, 0, types[tiles]).astype(np.uint8))
    colours = map(ImageColor.getrgb, ("#fff", *TYPE_COLOURS))
    picture.putpalette([value for colour in colours for value in colour])
    picture.save(content := io.BytesIO(), "PNG")
    write_bytes(slide_folder / TYPE_MAP_FILE, content.getbuffer())
