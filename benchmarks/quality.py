"""What the tile filters keep of real tissue, and leave out of glass and pen.

FIELDS are folders of images without pen, at 1 µm/px. Each is also tried in simulated stains and
lights. PEN has thumbnails `pen_NAME.png` with `pen_NAME_mask.png`. SLIDES are whole slides.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

from pgcidl._errors import SlideError
from pgcidl._units import Tiling
from pgcidl.slides.reader import SlideReader, resolve_mpp
from pgcidl.slides.tiling import tile_slide

TILE_UM = 96
# Optical densities in red, green and blue.
HAEMATOXYLIN = (0.65, 0.70, 0.29)
EOSIN = (0.07, 0.99, 0.11)
DAB = (0.27, 0.57, 0.78)
ANILINE_BLUE = (0.85, 0.45, 0.12)
LIGHT_GREEN = (0.85, 0.25, 0.40)
LIGHTS = {
    "yellow": (1, 0.93, 0.72),
    "blue": (0.76, 0.88, 1),
    "pink": (1, 0.86, 0.93),
    "green": (0.82, 1, 0.85),
    "grey": (0.78, 0.78, 0.78),
    "dim": (0.55, 0.53, 0.5),
}


def lit(image: Image.Image, light: tuple) -> Image.Image:
    return image.point([round(value * gain) for gain in light for value in range(256)])


def faded(image: Image.Image, strength: float) -> Image.Image:
    return image.point([round(245 * (value / 245) ** strength) for value in range(256)] * 3)


def soft(image: Image.Image, microns: float) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(microns))


def restained(image: Image.Image, nuclei: tuple, rest: tuple, strengths: tuple) -> Image.Image:
    """Put other dyes in the place of haematoxylin and eosin."""
    densities = -np.log(np.asarray(image, np.float32).clip(1, 245) / 245)
    amounts = (densities @ np.linalg.pinv(np.float32([HAEMATOXYLIN, EOSIN]))).clip(0)
    dyes = np.float32([nuclei, rest]) * np.float32(strengths)[:, None]
    return Image.fromarray((245 * np.exp(-amounts @ dyes)).astype(np.uint8))


def vignetted(image: Image.Image) -> Image.Image:
    down, across = np.ogrid[-1 : 1 : image.height * 1j, -1 : 1 : image.width * 1j]
    light = (1 - 0.15 * (down**2 + across**2)).astype(np.float32)
    return Image.fromarray((np.asarray(image) * light[..., None]).astype(np.uint8))


CHANGES: dict[str, Callable[[Image.Image], Image.Image]] = {
    "as it is": lambda image: image,
    "faded to 50%": partial(faded, strength=0.5),
    "faded to 25%": partial(faded, strength=0.25),
    **{f"{name} light": partial(lit, light=light) for name, light in LIGHTS.items()},
    "half the colour": lambda image: Image.blend(image, image.convert("L").convert("RGB"), 0.5),
    "soft, 2 µm": partial(soft, microns=2),
    "soft, 4 µm": partial(soft, microns=4),
    "faded, yellow, soft": lambda image: soft(lit(faded(image, 0.4), LIGHTS["yellow"]), 2),
    "faded, blue, vignetted": lambda image: vignetted(lit(faded(image, 0.4), LIGHTS["blue"])),
    "counterstain alone": partial(restained, nuclei=HAEMATOXYLIN, rest=DAB, strengths=(0.4, 0.05)),
    "strong DAB": partial(restained, nuclei=DAB, rest=DAB, strengths=(2.5, 1.5)),
    "DAB on haematoxylin": partial(restained, nuclei=HAEMATOXYLIN, rest=DAB, strengths=(1, 3)),
    "dense haematoxylin": partial(restained, nuclei=HAEMATOXYLIN, rest=EOSIN, strengths=(2.2, 1)),
    "aniline blue": partial(restained, nuclei=HAEMATOXYLIN, rest=ANILINE_BLUE, strengths=(1, 2)),
    "light green": partial(restained, nuclei=HAEMATOXYLIN, rest=LIGHT_GREEN, strengths=(0.7, 2)),
}


def kept_pixels(path: Path, mpp: float, **options) -> np.ndarray | None:
    """Whether each pixel of the grid is in a kept tile, or None if the slide has no tissue."""
    with SlideReader(path) as reader:
        try:
            tiles = tile_slide(reader, mpp, Tiling(TILE_UM, 96, **options))
        except SlideError:
            return None
    kept = tiles.layers["kept"].repeat(tiles.side_px, 0).repeat(tiles.side_px, 1)
    return kept[: reader.height_px, : reader.width_px]


def is_stained(image: Image.Image) -> np.ndarray:
    """The tissue of an unchanged picture, at full resolution and without the filters' help."""
    pixels = np.asarray(image.filter(ImageFilter.BoxBlur(1)), np.int16)
    return (np.ptp(pixels, axis=2) >= 20) & (pixels[..., 1] < 200)


def fields(folders: list[Path], scratch: Path, most: int) -> None:
    paths = []
    for folder in folders:
        found = sorted(folder.iterdir())
        paths += found[:: max(1, len(found) // most)][:most]
    images = [Image.open(path).convert("RGB") for path in paths]
    tissues = [is_stained(image) for image in images]
    print(
        f"| {len(images)} fields | Refused | Tissue kept | Worst | The same three with --fine | | |"
    )
    for name, change in CHANGES.items():
        counts = {False: [], True: []}
        for image, tissue in zip(images, tissues, strict=True):
            change(image).save(scratch / "field.jpg", quality=90)
            for fine, rows in counts.items():
                kept = kept_pixels(scratch / "field.jpg", 1, fine=fine)
                height, width = np.array(tissue.shape) // TILE_UM * TILE_UM
                in_grid = tissue if fine else tissue[:height, :width]
                rows.append((0 if kept is None else in_grid[kept].sum(), in_grid.sum()))
        print(f"| {name} | {_summary(counts[False])} | {_summary(counts[True])} |")


def _summary(counts: list[tuple[int, int]]) -> str:
    kept, whole = np.transpose(counts)
    return f"{(kept == 0).sum()} | {kept.sum() / whole.sum():.1%} | {(kept / whole).min():.0%}"


def pen(folder: Path) -> None:
    for mask in sorted(folder.glob("pen_*_mask.png")):
        path = mask.with_name(mask.name.replace("_mask", ""))
        for mpp in (8, 16, 24):
            kept = kept_pixels(path, mpp)
            height, width = kept.shape
            ink = np.asarray(Image.open(mask))[:height, :width]
            side = TILE_UM // mpp
            inked = ink.reshape(height // side, side, -1, side).any((1, 3))
            clean = is_stained(Image.open(path).convert("RGB"))[:height, :width]
            clean &= ~inked.repeat(side, 0).repeat(side, 1)
            print(
                f"{path.name} at {mpp} µm/px: {1 - kept[ink].mean():.1%} of the ink is left out, "
                f"and {kept[clean].mean():.1%} of the clean tissue is kept"
            )


def blank(light: tuple, *, dust: bool, vignette: bool) -> Image.Image:
    """A simulated camera field of bare glass at 1 µm/px."""
    random = np.random.default_rng(0)
    pixels = random.normal(240, 3, (480, 672, 3))
    if dust:
        for y, x, side, grey in random.integers((0, 0, 2, 60), (480, 672, 14, 200), (25, 4)):
            pixels[y : y + side, x : x + side] = grey
    image = lit(soft(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), 0.5), light)
    return vignetted(image) if vignette else image


def blanks(scratch: Path) -> None:
    accepted = []
    lights = {"white": (1, 1, 1), **LIGHTS}
    for name, light in lights.items():
        for dust, vignette in np.ndindex(2, 2):
            blank(light, dust=dust, vignette=vignette).save(scratch / "blank.jpg", quality=90)
            if kept_pixels(scratch / "blank.jpg", 1) is not None:
                accepted.append(f"{name} ({dust=}, {vignette=})")
    print(f"{len(accepted)} of {4 * len(lights)} blank fields are taken for tissue:", *accepted)


def slide(path: Path, unstated_mpp: float) -> None:
    """Count the kept tiles among those of bare glass, in which hardly a pixel is stained."""
    with SlideReader(path) as reader:
        mpp = resolve_mpp(path.name, reader.stated_mpp, None, unstated_mpp)
        started = time.process_time()
        tiles = tile_slide(reader, mpp, Tiling(TILE_UM, 96))
        seconds = time.process_time() - started
        kept = tiles.layers["kept"]
        rows, columns = kept.shape
        side = min(24, tiles.side_px)
        extent = columns * tiles.side_px, rows * tiles.side_px
        pixels, _ = reader.read_reduced(extent, (columns * side, rows * side))
    coloured = (np.ptp(pixels, axis=2) >= 12) & (pixels[..., 1] < 228)
    is_glass = coloured.reshape(rows, side, columns, side).mean((1, 3)) < 0.01
    print(
        f"{path.name}: {len(tiles)} tiles in {seconds:.2f} s; "
        f"{kept[is_glass].sum()} of {is_glass.sum()} tiles of glass are kept"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fields", type=Path, nargs="+")
    parser.add_argument("--most", type=int, default=25, help="fields from each folder")
    parser.add_argument("--pen", type=Path)
    parser.add_argument("--slides", type=Path, nargs="+", default=[])
    parser.add_argument("--slide-mpp", type=float, default=16, help="where a slide states none")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.fields:
            fields(options.fields, Path(scratch), options.most)
        blanks(Path(scratch))
    if options.pen:
        pen(options.pen)
    for path in options.slides:
        slide(path, options.slide_mpp)


if __name__ == "__main__":
    main()
