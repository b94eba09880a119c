"""Synthetic slides for the demo and for checks. They imitate H&E, and hold no real tissue."""

from pathlib import Path

import numpy as np
import tifffile
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw, ImageFilter

from pgcidl._atomic import atomic_path
from pgcidl.slides.pyramid import Mask, Pixels

MPP = 1.0
_HEIGHT = 768
_WIDTH = 960
_PATCH = 310  # a texture repeats at this many pixels, which is out of step with the tiles
_GLASS = (244, 244, 244)
_Rgb = tuple[int, int, int]


def draw_slide(rng: np.random.Generator, *, lesion: bool) -> Pixels:
    """Draw pink stroma with a patch of lymphocytes, and for a `lesion` one of crowded nuclei."""
    centre = np.array([_HEIGHT, _WIDTH]) / 2
    tissue = _blob(rng, centre, 320)
    angle = rng.uniform(0, 2 * np.pi)
    offset = 150 * np.array([np.sin(angle), np.cos(angle)])
    stroma = _texture(rng, (233, 170, 198), (110, 62, 140), nuclei=120, radii=(5, 1.6))
    patch = _blob(rng, centre - offset, rng.uniform(100, 150))
    lymphocytes = _texture(rng, (214, 165, 205), (66, 40, 120), nuclei=1100, radii=(2.8, 2.8))
    layers = [(tissue, stroma), (patch, lymphocytes)]
    if lesion:
        cells = _texture(rng, (200, 130, 180), (118, 52, 138), nuclei=290, radii=(9, 6.5))
        layers.append((_blob(rng, centre + offset, rng.uniform(150, 200)), cells))
    image = np.full((_HEIGHT, _WIDTH, 3), _GLASS, np.uint8)
    for mask, texture in layers:
        np.copyto(image, texture, where=(mask & tissue)[..., None])
    return image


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
    angles = np.linspace(0, 2 * np.pi, 180)
    ripple = sum(np.sin(k * angles + rng.uniform(0, 2 * np.pi)) / k for k in (2, 3, 5))
    reach = radius * (1 + 0.13 * ripple)
    outline = np.stack([1.2 * reach * np.cos(angles), reach * np.sin(angles)], 1) + centre[::-1]
    mask = Image.new("1", (_WIDTH, _HEIGHT))
    ImageDraw.Draw(mask).polygon(outline.ravel().tolist(), fill=1)
    return np.asarray(mask)


def _texture(
    rng: np.random.Generator, cytoplasm: _Rgb, chromatin: _Rgb, nuclei: int, radii: ArrayLike
) -> Pixels:
    grain = Image.fromarray(rng.normal(0, 9, (_PATCH // 6, _PATCH // 12)).astype(np.float32))
    ground = np.asarray(grain.resize((_PATCH, _PATCH)))[..., None] + rng.normal(cytoplasm, 4)
    image = Image.fromarray(ground.clip(0, 255).astype(np.uint8))
    draw = ImageDraw.Draw(image)
    centres = rng.uniform(0, _PATCH, (nuclei, 2))
    sizes = np.multiply(rng.uniform(0.7, 1.3, (nuclei, 2)), radii)
    boxes = np.hstack([centres - sizes, centres + sizes]).tolist()
    colours = (rng.normal(0, 12, (nuclei, 1)) + chromatin).clip(0, 255).astype(int).tolist()
    for box, colour in zip(boxes, colours, strict=True):
        draw.ellipse(box, fill=tuple(colour))
    patch = np.asarray(image.filter(ImageFilter.GaussianBlur(0.7)))
    return np.pad(patch, ((0, _HEIGHT - _PATCH), (0, _WIDTH - _PATCH), (0, 0)), "wrap")
