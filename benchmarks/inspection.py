"""Time and memory of the whole command `pgcidl inspect`: on a huge slide, and on many slides.

The huge slide is synthetic: a disc of one textured JPEG tile, with levels in steps of 4.
The many are links to SLIDE.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from memory import peak_bytes

SIDE_PX, TILE_PX = 100_000, 256


def write_huge_slide(path: Path) -> None:
    noise = np.random.default_rng(0).normal(0, 25, (TILE_PX // 4, TILE_PX // 4, 1))
    texture = (noise.repeat(4, 0).repeat(4, 1) + np.array([200, 130, 180])).clip(0, 255)
    glass, tissue = (
        imagecodecs.jpeg_encode(pixels.astype(np.uint8), level=30)
        for pixels in (np.full_like(texture, 243), texture)
    )
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for factor in (1, 4, 16, 64):
            side = SIDE_PX // factor
            places = np.linspace(-1, 1, -(-side // TILE_PX))
            tiff.write(
                (tissue if x * x + y * y < 0.7 else glass for y in places for x in places),
                shape=(side, side, 3),
                dtype=np.uint8,
                tile=(TILE_PX, TILE_PX),
                photometric="rgb",
                compression="jpeg",
                subfiletype=int(factor > 1),
                metadata=None,
            )


def measure(title: str, *arguments) -> tuple[float, int]:
    started = time.perf_counter()
    peak = peak_bytes([sys.executable, "-m", "pgcidl", "inspect", *arguments])
    seconds = time.perf_counter() - started
    print(f"{title}: {seconds:.1f} s, {peak / 1e6:.0f} MB", flush=True)
    return seconds, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slide", type=Path)
    slide = parser.parse_args().slide
    with tempfile.TemporaryDirectory() as name:
        write_huge_slide(huge := Path(name) / "huge.tiff")
        for mpp in ("0.25", "0.5", "1"):
            measure(f"{SIDE_PX:,} px square at {mpp} µm/px", huge, "--slide-mpp", mpp)
        costs = []
        for count in (100, 1000):
            (folder := Path(name) / str(count)).mkdir()
            for number in range(count):
                (folder / f"{number}{slide.suffix}").symlink_to(slide.absolute())
            costs.append(measure(f"{count} slides", folder))
    time_ratio, memory_ratio = np.divide(costs[1], costs[0])
    print(f"{time_ratio:.1f} times the time, and {memory_ratio:.2f} times the memory")


if __name__ == "__main__":
    main()
