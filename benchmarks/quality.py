"""The pen, blur and fold filters on real pictures. Blur and folds are simulated on real tissue.

PEN has thumbnails `pen_NAME.png` with `pen_NAME_mask.png`. FIELDS are images without pen.
"""

import argparse
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from pgcidl._errors import SlideError
from pgcidl._units import Tiling
from pgcidl.slides.reader import SlideReader
from pgcidl.slides.tiling import tile_slide


def layers(image: Path | Image.Image, mpp: float, **options) -> dict[str, np.ndarray]:
    """Each layer, with a value for each pixel of the whole tiles."""
    with tempfile.TemporaryDirectory() as folder:
        if not isinstance(path := image, Path):
            image.save(path := Path(folder, "a.jpg"), quality=80)
        with SlideReader(path) as reader:
            tiles = tile_slide(reader, mpp, Tiling(96, 96, **options))
    side = tiles.side_px
    return {name: own.repeat(side, 0).repeat(side, 1) for name, own in tiles.layers.items()}


def pen(folder: Path) -> None:
    for mask in sorted(folder.glob("pen_*_mask.png")):
        for mpp in (8, 16, 24):
            path = mask.with_name(mask.name.replace("_mask", ""))
            kept, before = layers(path, mpp)["kept"], layers(path, mpp, keep_ink=True)["kept"]
            side, ink = 96 // mpp, np.asarray(Image.open(mask))[: len(kept), : kept.shape[1]]
            inked = ink.reshape(len(ink) // side, side, -1, side).any((1, 3))
            clean = before[::side, ::side] & ~inked
            shares = 1 - kept[ink].mean(), kept[::side, ::side][clean].mean()
            print(
                path.name,
                mpp,
                "µm/px: ink left out {:.1%}, clean tissue kept {:.1%}".format(*shares),
            )


def fields(folder: Path) -> None:
    for mpp in (0.5, 1, 1.5):
        counts = Counter()
        for path in sorted(folder.iterdir()):
            with suppress(SlideError):  # too small, or without tissue
                found = layers(path, mpp)
                counts.update(
                    fields=1, **{n: int(found[n].any()) for n in ("ink", "blur", "folds")}
                )
        print(folder, mpp, "µm/px, fields that lose tiles:", dict(counts))


def simulated(slide: Path) -> None:
    with SlideReader(slide) as reader:
        mpp = reader.stated_mpp[0]
        image = Image.fromarray(
            reader.thumbnail(min(8000, round(max(reader.width_px, reader.height_px) * mpp)))
        )
        mpp *= reader.width_px / image.width
    sharp = layers(slide, reader.stated_mpp[0])
    shares = {"sharp": sharp["blur"].sum() / sharp["tissue"].sum()}
    for microns in (2, 3, 4, 8):
        soft = np.array(image.filter(ImageFilter.GaussianBlur(microns / mpp)))
        noisy = (soft + np.random.default_rng(0).normal(0, 1.5, soft.shape)).clip(0, 255)
        soft = Image.fromarray(noisy.astype(np.uint8))
        tissue, kept = layers(soft, mpp, keep_blur=True)["kept"].sum(), 0
        with suppress(SlideError):  # all is out of focus
            kept = layers(soft, mpp)["kept"].sum()
        shares[f"σ {microns} µm"] = 1 - kept / tissue
    band = Image.new("1", image.size)
    ImageDraw.Draw(band).line(
        (0.55 * image.width, 0, 0.5 * image.width, image.height), 1, round(150 / mpp)
    )
    pixels, band = np.array(image), np.asarray(band)
    pixels[band] = (
        pixels[band] * np.roll(pixels, round(150 / mpp), 1)[band].astype(float) / 245
    ).clip(0, 255)
    found = layers(Image.fromarray(pixels), mpp)
    band = band[: len(found["kept"]), : found["kept"].shape[1]] & found["tissue"]
    shares |= {
        "folds as it is": sharp["folds"].sum() / sharp["tissue"].sum(),
        "a fold": found["folds"][band].sum() / max(1, band.sum()),
    }
    print(
        slide.name, "flagged:", ", ".join(f"{name} {share:.1%}" for name, share in shares.items())
    )


def timed(slide: Path) -> None:
    with SlideReader(slide) as reader:
        started = time.process_time()
        tiles = len(tile_slide(reader, reader.stated_mpp[0], Tiling(96, 96)))
    print(f"{(time.process_time() - started) / tiles * 1000:.3f} ms for each of {tiles} tiles")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {part.__name__: part for part in (pen, fields, simulated, timed)}
    for name in parts:
        parser.add_argument(f"--{name}", type=Path, nargs="+", default=[])
    for name, paths in vars(parser.parse_args()).items():
        for path in paths:
            parts[name](path)


if __name__ == "__main__":
    main()
