"""Drawn slides for the demo. They imitate H&E, and hold no real tissue."""

from pathlib import Path

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

from pgcidl._atomic import atomic_path
from pgcidl.slides.reader import Pixels

MPP = 1.0
_HEIGHT, _WIDTH = 960, 1248
_GLASS = (244, 244, 244)
Mask = NDArray[np.bool_]


def draw_slide(rng: np.random.Generator, *, lesion: bool) -> Pixels:
    """Pink stroma with a patch of lymphocytes and, if wanted, one of large crowded nuclei."""
    centre = np.array([_HEIGHT, _WIDTH]) / 2
    tissue = _blob(rng, centre, 410)
    angle = rng.uniform(0, 2 * np.pi)
    offset = 190 * np.array([np.sin(angle), np.cos(angle)])
    layers = [
        (tissue, _texture(rng, (233, 170, 198), (110, 62, 140), nuclei=1500, radii=(5, 1.6))),
        (
            _blob(rng, centre - offset, rng.uniform(120, 190)),
            _texture(rng, (214, 165, 205), (66, 40, 120), nuclei=14000, radii=(2.8, 2.8)),
        ),
    ]
    if lesion:
        cells = _texture(rng, (200, 130, 180), (118, 52, 138), nuclei=3600, radii=(9, 6.5))
        layers.append((_blob(rng, centre + offset, rng.uniform(170, 250)), cells))
    image = np.full((_HEIGHT, _WIDTH, 3), _GLASS, np.float64)
    stain = rng.normal(1, 0.02, 3)
    for mask, texture in layers:
        image[mask & tissue] = texture[mask & tissue] * stain
    return image.clip(0, 255).astype(np.uint8)


def write_pyramid(path: Path, image: Pixels, mpp: float) -> None:
    with atomic_path(path) as partial, tifffile.TiffWriter(partial) as tiff:
        for factor in (1, 4):
            tiff.write(
                np.asarray(Image.fromarray(image).reduce(factor)),
                tile=(256, 256),
                photometric="rgb",
                compression="zlib",
                resolution=(1e4 / mpp / factor, 1e4 / mpp / factor),
                resolutionunit="CENTIMETER",
                subfiletype=int(factor > 1),
                metadata=None,
            )


def _blob(rng: np.random.Generator, centre: NDArray[np.float64], radius: float) -> Mask:
    rows, columns = np.ogrid[:_HEIGHT, :_WIDTH]
    down, across = rows - centre[0], (columns - centre[1]) / 1.2
    angle = np.arctan2(down, across)
    ripple = sum(np.sin(k * angle + rng.uniform(0, 2 * np.pi)) / k for k in (2, 3, 5))
    return np.hypot(down, across) < radius * (1 + 0.13 * ripple)


def _texture(
    rng: np.random.Generator,
    cytoplasm: tuple[int, int, int],
    chromatin: tuple[int, int, int],
    nuclei: int,
    radii: tuple[float, float],
) -> Pixels:
    grain = Image.fromarray(rng.normal(0, 9, (_HEIGHT // 6, _WIDTH // 12)).astype(np.float32))
    ground = np.asarray(grain.resize((_WIDTH, _HEIGHT)))[..., None] + cytoplasm
    image = Image.fromarray(ground.clip(0, 255).astype(np.uint8))
    draw = ImageDraw.Draw(image)
    centres = rng.uniform((0, 0), (_WIDTH, _HEIGHT), (nuclei, 2))
    sizes = rng.uniform(0.7, 1.3, (nuclei, 2)) * radii
    boxes = np.hstack([centres - sizes, centres + sizes]).tolist()
    colours = (rng.normal(0, 12, (nuclei, 1)) + chromatin).clip(0, 255).astype(int).tolist()
    for box, colour in zip(boxes, colours, strict=True):
        draw.ellipse(box, fill=tuple(colour))
    return np.asarray(image.filter(ImageFilter.GaussianBlur(0.7)))
