"""Everything that needs a GPU, with no network: the benchmarks, and then the tests.

The weights are random, which changes no speed. The benchmarks need only PyTorch, timm and NumPy.
The tests need pgcidl installed with pytest, and are stopped at the time limit.
"""

import argparse
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "src"))

from pgcidl.compute.two_pass import View, first_pass, second_pass  # noqa: E402
from pgcidl.encoders.encoder import Encoder  # noqa: E402
from pgcidl.encoders.registry import find_encoder  # noqa: E402
from pgcidl.models.bag import Bag  # noqa: E402
from pgcidl.models.classifier import Classifier  # noqa: E402
from pgcidl.models.contract import Progress  # noqa: E402
from pgcidl.models.registry import create_model  # noqa: E402

ENCODERS = "convnext-tiny-mid", "swin-tiny-mid", "resnet50"
HEADS = "pgcidl", "pgcidl-paper", "abmil", "clam-sb", "transmil"
LIMIT_S, WIDTH = 570, 768


def seconds(job, device: torch.device) -> float:
    """The second call's time, as the first loads kernels."""
    for _ in range(2):
        started = time.perf_counter()
        job()
        if device.type != "cpu":
            getattr(torch, device.type).synchronize()
    return time.perf_counter() - started


def time_encoder(name: str, device: torch.device, batches: int) -> None:
    side = (spec := find_encoder(name)).tiling.tile_px
    encoder, rng = Encoder(spec, spec.build(side), side), np.random.default_rng(0)
    wanted = encoder.encode([few := rng.integers(0, 256, (4, side, side, 3), np.uint8)])
    size = encoder.to(device).batch_size
    tiles = [rng.integers(0, 256, (size, side, side, 3), np.uint8)] * batches
    places = np.zeros((size * batches, 2), np.int64)
    gradients = torch.ones(len(places), encoder.width, device=device)
    for precision in ("float32", "bfloat16")[: 1 + (device.type == "cuda")]:
        view = View(bfloat16=precision == "bfloat16")
        found = first_pass(encoder, [few], places[:4], view).cpu()
        forward = seconds(partial(first_pass, encoder, tiles, places, view), device)
        backward = seconds(partial(second_pass, encoder, tiles, places, view, gradients), device)
        print(
            f"{name} in {precision}: {len(places) / forward:,.0f} tiles a second, and "
            f"{len(places) / backward:,.0f} with gradients; cosine with the CPU's features "
            f"{torch.cosine_similarity(found, wanted).mean():.5f}"
        )


def time_head(name: str, device: torch.device, tiles: int) -> None:
    times = []
    for place in (torch.device("cpu"), device):
        cells = torch.stack(torch.unravel_index(torch.arange(tiles), (tiles, 150)), 1)
        model = Classifier(create_model(name, WIDTH, 2)).to(place)
        bag = Bag(torch.randn(tiles, WIDTH, device=place), cells.to(place))

        def step(model=model, bag=bag, place=place):
            label = torch.tensor([1], device=place)
            model.head.loss([model.standardised(bag)], label, Progress(0, 1, 0)).backward()

        times.append(seconds(step, place))
    print(f"{name}: a step on {tiles:,} tiles in {times[1]:.3f} s; the CPU takes {times[0]:.3f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu tries this command without a GPU")
    device, started = torch.device(parser.parse_args().device), time.perf_counter()
    if device.type == "cuda" and not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU. Check the driver and PyTorch's CUDA build.")
    os.environ.update(HF_HUB_OFFLINE="1", PGCIDL_TEST_GPU=str(device))
    sys.stdout.reconfigure(line_buffering=True)
    is_gpu = device.type == "cuda"
    print(f"PyTorch {torch.__version__} on {torch.cuda.get_device_name() if is_gpu else device}")
    for name in ENCODERS:
        time_encoder(name, device, batches=16 if is_gpu else 1)
    for name in HEADS:
        time_head(name, device, tiles=10_000 if is_gpu else 1000)
    tests = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "--tb=short"]
    left = LIMIT_S - (time.perf_counter() - started)
    try:
        sys.exit(subprocess.run(tests, cwd=ROOT, timeout=left).returncode)
    except subprocess.TimeoutExpired:
        sys.exit(f"The tests were stopped after {LIMIT_S} s in all.")


if __name__ == "__main__":
    main()
