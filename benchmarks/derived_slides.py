"""Larger JPEG slides made from one at 1 µm/px, a tile at a time."""

import math
from functools import cache
from itertools import product
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

TILE_PX = 256


def write_enlarged(source: Path, path: Path) -> None:
    _write(source, path, zoom=4, copies=(1, 1), spare_px=3)


def write_tenfold(source: Path, path: Path) -> None:
    _write(source, path, zoom=1, copies=(2, 5), spare_px=0)


def _write(source: Path, path: Path, zoom: int, copies: tuple[int, int], spare_px: int) -> None:
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    image = tifffile.imread(source)
    shape = [n * side * zoom + spare_px for n, side in zip(copies, image.shape, strict=False)]

    @cache
    def blank(colour: bytes) -> bytes:
        return _jpeg(np.full((TILE_PX, TILE_PX, 3), list(colour), np.uint8))

    def tiles(pixels: np.ndarray, span: int, size: list[int]):
        for corner in product(*(range(math.ceil(side / TILE_PX)) for side in size)):
            spans = zip(corner, pixels.shape, strict=False)
            part = pixels[np.ix_(*((n * span + np.arange(span)) % side for n, side in spans))]
            if (part == part[0, 0]).all():
                yield blank(part[0, 0].tobytes())
            else:
                yield _jpeg(np.asarray(Image.fromarray(part).resize((TILE_PX, TILE_PX))))

    with tifffile.TiffWriter(partial := path.with_suffix(".partial"), bigtiff=True) as tiff:
        for factor in (1, 4, 16, 32):
            step, size = max(1, factor // zoom), [side // factor for side in shape]
            pixels = np.asarray(Image.fromarray(image).reduce(step))
            tiff.write(
                tiles(pixels, TILE_PX * factor // zoom // step, size),
                shape=(*size, 3),
                dtype=np.uint8,
                tile=(TILE_PX, TILE_PX),
                photometric="ycbcr",
                compression="jpeg",
                resolution=(1e4 * zoom / factor,) * 2,
                resolutionunit="CENTIMETER",
                subfiletype=int(factor > 1),
                metadata=None,
            )
    partial.rename(path)


def _jpeg(pixels: np.ndarray) -> bytes:
    return imagecodecs.jpeg_encode(pixels, level=85, subsampling="420")
