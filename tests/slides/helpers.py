"""Drawn slides, and short ways to tile them."""

import numpy as np
from PIL import Image, ImageDraw
from support import (
    GLASS,
    LESION,
    SIDE,
    scene,
    write_slide,
)

import pgcidl
from pgcidl._units import Tiling
from pgcidl.slides.reader import SlideReader
from pgcidl.slides.stream import tile_batches
from pgcidl.slides.tiling import tile_slide

IMAGE = scene(0, LESION) - np.random.default_rng(0).integers(0, 4, (256, 320, 1), np.uint8)
TILING = Tiling(float(SIDE), SIDE)
TISSUE = [[x * SIDE, y * SIDE] for y in range(1, 7) for x in range(1, 9)]

# A canvas is drawn at 4 µm/px, so a tile of 96 µm is 24 pixels.
MPP, TILE = 4, 24


def tiled(path, mpp=1.0, tiling=TILING, mask=None):
    with SlideReader(path) as reader:
        return tile_slide(reader, mpp, tiling, mask)


def pixels(slide, batch_size=7, workers=2):
    return np.concatenate(list(tile_batches(slide.tiles, batch_size, workers)))


def canvas(glass=GLASS):
    image = Image.new("RGB", (20 * TILE, 16 * TILE), glass)
    return image, ImageDraw.Draw(image)


def box(left, top, right, bottom):
    return left * TILE, top * TILE, right * TILE - 1, bottom * TILE - 1


def cells(left, top, right, bottom):
    return {(x, y) for x in range(left, right) for y in range(top, bottom)}


def marked(layer):
    return {(x, y) for y, x in np.argwhere(layer).tolist()}


def cells_of(slide):
    return set(map(tuple, (slide.coords // slide.side_px).tolist()))


def tiled_canvas(folder, image, **options):
    """Tile a canvas, after adding a scanner's noise."""
    noisy = np.asarray(image) + np.random.default_rng(0).normal(0, 2, (*image.size[::-1], 3))
    path = write_slide(folder / "a.tiff", noisy.clip(0, 255).astype(np.uint8), MPP)
    return tiled(path, MPP, Tiling(96, 96, **options))


def inspected(path, **options):
    (slide,) = pgcidl.inspect(path, **options)["slides"]
    return slide
