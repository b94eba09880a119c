"""Each stage of `pgcidl extract` and the whole, beside the bare encoder and LazySlide.

SLIDE is at 1 µm/px and has 5,000 tiles or more. JPEG copies of it are made in the work folder: one
enlarged to 0.25 µm/px, whose levels are not whole multiples, as in real scans, and one of ten
slides side by side. PYTHON is the interpreter of an environment that has LazySlide.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import openslide
import timm
import torch
from derived_slides import write_enlarged, write_tenfold
from memory import peak_bytes
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

from pgcidl._console import quietly
from pgcidl._launch import worker_count
from pgcidl._units import Tiling
from pgcidl.compute.devices import devices_named
from pgcidl.compute.pipeline import Pipeline
from pgcidl.compute.precision import fastest_precision
from pgcidl.compute.runtime import running_on
from pgcidl.encoders.encoder import load_pretrained
from pgcidl.encoders.registry import find_encoder
from pgcidl.features.extractor import Extractor
from pgcidl.settings import ComputeSettings
from pgcidl.slides.reader import SlideReader
from pgcidl.slides.stream import tile_batches
from pgcidl.slides.tiling import tile_slide

SIDE, BATCH, SAMPLE, CORES = 96, 32, 640, worker_count(None)
ARCHITECTURES = {
    "swin-tiny": ("swin_tiny_patch4_window7_224", {"img_size": SIDE, "window_size": 3}),
    "resnet50": ("resnet50", {}),
}


def timed(job):
    started = time.perf_counter()
    return job(), time.perf_counter() - started


def reading(slide: Path):
    """Prints the stages before the encoder, and returns the tiled slide and the reading rate."""
    reader, opening = timed(lambda: SlideReader(slide))
    tiled, tissue = timed(lambda: tile_slide(reader, reader.stated_mpp[0], Tiling(SIDE, SIDE)))
    count, resizing, resize = len(tiled), [], Image.Image.resize

    def ours(threads):
        return timed(lambda: sum(map(len, tile_batches(tiled.tiles, BATCH, threads))))[1]

    def noting(*arguments, **options):
        image, seconds = timed(lambda: resize(*arguments, **options))
        resizing.append(seconds)
        return image

    def plain():
        source = openslide.OpenSlide(slide)
        level = source.get_best_level_for_downsample(1.02 * tiled.side_px / SIDE)
        size = [round(tiled.side_px / source.level_downsamples[level])] * 2
        for corner in tiled.coords.tolist():
            np.asarray(source.read_region(corner, level, size).convert("RGB").resize((SIDE, SIDE)))

    with patch.object(Image.Image, "resize", noting):
        ours(1)
    alone, together, theirs = ours(1), ours(CORES), timed(plain)[1]
    print(
        f"\n{slide.name}, {count:,} tiles: open {opening:.2f} s, tissue {tissue:.2f} s, "
        f"read {alone - sum(resizing):.2f} s, resize {sum(resizing):.2f} s\n"
        f"  reading against OpenSlide's {theirs:.2f} s: {theirs / together:.1f}× with {CORES} "
        f"threads, {theirs / alone:.1f}× with one"
    )
    return tiled, count / together


@torch.inference_mode()
def bare_encoder(name: str, device: torch.device) -> tuple[float, float]:
    """Tiles a second of timm's float32 network on tensors in memory, and a tile's operations."""
    architecture, settings = ARCHITECTURES[name]
    network = timm.create_model(architecture, num_classes=0, **settings).eval().to(device)
    batches = torch.randn(SAMPLE, 3, SIDE, SIDE, device=device).split(
        BATCH if device.type == "cpu" else SAMPLE
    )
    with FlopCounterMode(display=False) as counter:
        network(batches[0]).cpu()
    seconds = timed(lambda: [network(batch).cpu() for batch in batches])[1]
    return SAMPLE / seconds, counter.get_total_flops() / len(batches[0])


def matrix_rate(device: torch.device, precision: str) -> float:
    """The best of PyTorch's product and, on a processor, oneDNN's."""
    matrix = torch.randn(3072, 3072, device=device).to(getattr(torch, precision))
    products = [lambda: (matrix @ matrix)[0, 0].item()]
    if device.type == "cpu":
        linear = torch.ops.mkldnn._linear_pointwise
        products.append(lambda: linear(matrix, matrix, None, "none", [], ""))
    return 2 * len(matrix) ** 3 / min(timed(product)[1] for product in products * 3)


def encoding(name: str, tiled, devices, precision: str) -> float:
    """Prints the stages from the encoder on, and returns its rate on pixels in memory."""
    encoder, tiles = load_pretrained(find_encoder(name), SIDE), tiled.tiles[:SAMPLE]
    pixels, pipeline = (
        next(tile_batches(tiles, SAMPLE, 1)),
        Pipeline(encoder, devices, precision, CORES),
    )
    with patch("pgcidl.compute.pipeline.batch_reader", lambda _: nullcontext(pixels.__getitem__)):
        list(pipeline.encode([tiles[: BATCH * CORES]], quietly))
        (features,), seconds = timed(lambda: list(pipeline.encode([tiles], quietly)))
    with tempfile.TemporaryDirectory() as folder:
        whole = np.resize(features, (len(tiled), encoder.width))
        with running_on(
            ComputeSettings(device="cpu", cache=folder, precision=precision)
        ) as runtime:
            extractor = Extractor(encoder, runtime)
        writing = timed(lambda: extractor._store(tiled, tiled.tiles, whole))[1]
    in_all = seconds / SAMPLE * len(tiled)
    print(f"  {precision}: encode {in_all:.1f} s, hash and write {writing:.2f} s")
    return SAMPLE / seconds


def whole_command(slide: Path, name: str, precision: str, device: str) -> tuple[float, int]:
    """With Python's start and an empty cache."""
    with tempfile.TemporaryDirectory() as folder:
        flags = {"out": f"{folder}/out", "cache": folder, "encoder": name, "device": device}
        flags |= {"precision": precision, "tile-um": SIDE, "tile-px": SIDE}
        command = [sys.executable, "-m", "pgcidl", "extract", slide]
        peak, seconds = timed(
            lambda: peak_bytes(command + [f"--{k}={v}" for k, v in flags.items()])
        )
    return seconds, peak


def lazyslide_rate(python: str, slide: Path, name: str, device: torch.device) -> float:
    script = Path(__file__).with_name("lazyslide_extract.py")
    command = [python, script, slide, json.dumps(ARCHITECTURES[name]), str(SIDE), device.type]
    output, seconds = timed(lambda: subprocess.check_output(command, text=True))
    tiles, working = json.loads(output.splitlines()[-1])
    print(f"  LazySlide: {tiles:,} tiles in {seconds:.0f} s, {working:.0f} s without its imports")
    return tiles / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slide", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--lazyslide", metavar="PYTHON")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    fine, large = args.work / "0.25.tiff", args.work / "tenfold.tiff"
    write_enlarged(args.slide, fine)
    write_tenfold(args.slide, large)
    device, costs = (devices := devices_named(args.device))[0], {}
    precisions = {"auto": fastest_precision(device), "float32": "float32"}
    limits = {precision: matrix_rate(device, precision) for precision in precisions.values()}
    print(f"Matrix rates, GFLOP/s: { {name: round(rate / 1e9) for name, rate in limits.items()} }")
    for slide in (args.slide, fine):
        tiled, read_rate = reading(slide)
        for name in ARCHITECTURES:
            bare, operations = bare_encoder(name, device)
            print(f"{name}: the bare encoder does {bare:.0f} tiles/s")
            theirs = args.lazyslide and lazyslide_rate(args.lazyslide, slide, name, device)
            for flag, precision in precisions.items():
                alone = encoding(name, tiled, devices, precision)
                costs[slide, name, flag] = cost = whole_command(slide, name, flag, args.device)
                rate = len(tiled) / cost[0]
                print(
                    f"    whole {cost[0]:.1f} s, {rate:.0f} tiles/s: {rate / bare:.2f}× bare, "
                    + (f"{rate / theirs:.2f}× LazySlide, " if theirs else "")
                    + f"{rate / min(bare, read_rate):.0%} of the slower of bare and reading; "
                    f"encoding at {alone * operations / limits[precision]:.0%} of the matrix rate",
                    flush=True,
                )
    small, big = (
        costs[args.slide, "swin-tiny", "auto"],
        whole_command(large, "swin-tiny", "auto", args.device),
    )
    print(
        f"\nTen times the tiles: {big[0] / small[0]:.1f}× the time, {big[1] / small[1]:.2f}× the "
        f"memory ({big[1] / 1e9:.2f} GB)"
    )
    command = [sys.executable, "-m", "pgcidl", "--help"]
    print(f"--help: {timed(lambda: subprocess.check_output(command))[1]:.2f} s")


if __name__ == "__main__":
    main()
