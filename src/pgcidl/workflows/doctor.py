"""`pgcidl doctor`: checks of the readers, the devices, the weights, the cache and the speed."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata, util
from pathlib import Path
from typing import Literal

import numpy as np
from rich.filesize import decimal

from pgcidl._console import duration, quietly
from pgcidl._launch import worker_count
from pgcidl._options import command
from pgcidl.settings import DoctorSettings, PathLike

_TRIAL_S = 2
_EXTRAS = {
    "transformers": "encoders in its format, such as Phikon and PLIP",
    "ray": "--ray",
}


@dataclass(frozen=True)
class Finding:
    topic: str
    text: str
    remedy: str = ""
    mark: Literal["ok", "note", "BROKEN"] = "ok"


def check_readers() -> Iterator[Finding]:
    import openslide

    from pgcidl.slides.reader import SlideReader

    with tempfile.TemporaryDirectory() as folder, SlideReader(_drawn_slide(folder)) as reader:
        reader.thumbnail(64)
    yield Finding("Readers", f"OpenSlide {openslide.__library_version__} read a drawn slide")
    for name, use in (
        ("tifffile", "OME-TIFF and other TIFF"),
        ("imagecodecs", "their compressions"),
        ("simplejpeg", "fast JPEG tiles"),
        ("wsidicom", "DICOM that OpenSlide refuses"),
    ):
        __import__(name)
        yield Finding("Readers", f"{name} {metadata.version(name)}, for {use}")


def check_devices(name: str) -> Iterator[Finding]:
    import psutil
    import torch

    from pgcidl.compute.devices import FULL, devices_named, fastest_precision

    memory = decimal(psutil.virtual_memory().total)
    kind = torch.backends.cpu.get_cpu_capability()
    yield Finding(
        "Devices", f"PyTorch {torch.__version__}; {worker_count(None)} cores ({kind}), {memory}"
    )
    devices = devices_named(name)
    for device in devices:
        if device.type == "cuda":
            free = decimal(torch.cuda.mem_get_info(device)[0])
            yield Finding("Devices", f"{device}: {torch.cuda.get_device_name(device)}, {free} free")
    if name == "auto" and devices[0].type == "cpu" and shutil.which("nvidia-smi"):
        remedy = "Install the PyTorch build for your driver, or ask the scheduler for a GPU."
        yield Finding("Devices", "An NVIDIA driver, but no GPU for PyTorch", remedy, "note")
    precision = fastest_precision(devices[0])
    if precision == FULL:
        remedy = "A GPU, or a processor with bfloat16 instructions, is at least twice as fast."
        yield Finding("Precision", f"{FULL} on {devices[0]}", remedy, "note")
    else:
        yield Finding("Precision", f"{precision} on {devices[0]}, where it passes its trial")


def check_weights() -> Iterator[Finding]:
    from huggingface_hub import try_to_load_from_cache

    from pgcidl.encoders.hub import WEIGHTS_FILES
    from pgcidl.encoders.registry import DEFAULT_ENCODER, PRESETS

    def is_cached(repository: str) -> bool:
        return any(isinstance(try_to_load_from_cache(repository, f), str) for f in WEIGHTS_FILES)

    cached = [name for name, s in PRESETS.items() if s.repository and is_cached(s.repository)]
    if cached:
        yield Finding("Weights", f"Downloaded: {', '.join(cached)}")
    if DEFAULT_ENCODER not in cached:
        command = f"hf download {PRESETS[DEFAULT_ENCODER].repository} {WEIGHTS_FILES[0]}"
        remedy = f"The first run gets it. Before working offline, run: {command}"
        yield Finding("Weights", f"{DEFAULT_ENCODER} is not downloaded yet", remedy, "note")


def check_cache(folder: PathLike | None) -> Iterator[Finding]:
    from pgcidl.compute.cache import Cache

    cache = Cache(folder)
    with cache.in_use():
        used = sum(stat.st_size for stat in cache.feature_files().values())
    free = shutil.disk_usage(cache.root).free
    yield Finding("Cache", f"{cache.root}: {decimal(used)} used, {decimal(free)} free")


def check_extras() -> Iterator[Finding]:
    for name, use in _EXTRAS.items():
        if util.find_spec(name):
            yield Finding("Extras", f"{name}, for {use}")
        else:
            remedy = f"pip install 'pgcidl[{name}]'"
            yield Finding("Extras", f"No {name}, for {use}", remedy, "note")


def check_speed(device: str) -> Iterator[Finding]:
    """Time the default encoder with random weights, which are as fast and need no download."""
    from pgcidl.compute.devices import devices_named, fastest_precision
    from pgcidl.compute.executors import succeeded
    from pgcidl.compute.pipeline import Pipeline, check_fast_paths
    from pgcidl.encoders.encoder import Encoder
    from pgcidl.encoders.registry import DEFAULT_ENCODER, PRESETS
    from pgcidl.slides import synthetic
    from pgcidl.slides.reader import SlideReader
    from pgcidl.slides.tiling import tile_slide

    spec = PRESETS[DEFAULT_ENCODER]
    devices = devices_named(device)
    encoder = Encoder(spec, spec.build(spec.tiling.tile_px), spec.tiling.tile_px)
    fallbacks = check_fast_paths(encoder) if devices[0].type == "cpu" else {}
    for name, fallback in fallbacks.items():
        if fallback:
            remedy = "The plain PyTorch path is used instead, which is slower."
            yield Finding("Speed", f"{name}: not in use; {fallback}", remedy, "note")
        else:
            yield Finding("Speed", f"{name}: in use")
    pipeline = Pipeline(encoder, devices, fastest_precision(devices[0]), worker_count(None))
    with tempfile.TemporaryDirectory() as folder, SlideReader(_drawn_slide(folder)) as reader:
        tiles = tile_slide(reader, synthetic.MPP, spec.tiling).tiles
        tiles = tiles[np.arange(pipeline.batch_size * pipeline.pool_size) % len(tiles)]
        rates: list[float] = []
        started = time.perf_counter()
        while len(rates) < 2 or time.perf_counter() - started < _TRIAL_S:
            before = time.perf_counter()
            (outcome,) = pipeline.encode([tiles], quietly)
            rates.append(len(succeeded(outcome).features) / (time.perf_counter() - before))
    slide = duration(10_000 / max(rates))
    yield Finding("Speed", f"{spec.name}: {max(rates):,.0f} tiles a second, or {slide} for 10,000")


def _drawn_slide(folder: str) -> Path:
    from pgcidl.slides import synthetic

    image = synthetic.draw_slide(np.random.default_rng(0), lesion=True)
    path = Path(folder) / "drawn.tiff"
    synthetic.write_pyramid(path, image, synthetic.MPP)
    return path


@command(DoctorSettings)
def doctor(settings: DoctorSettings) -> Iterator[Finding]:
    """Yield each finding as soon as it is made. A check that fails does not stop the others."""
    reinstall = "Install pgcidl again, in a new environment."
    other_cache = "Give --cache or $PGCIDL_CACHE a folder of your own."
    for topic, findings, remedy in (
        ("Readers", check_readers(), reinstall),
        ("Devices", check_devices(settings.device), "Try --device cpu."),
        ("Weights", check_weights(), "Check $HF_HOME."),
        ("Cache", check_cache(settings.cache), other_cache),
        ("Extras", check_extras(), reinstall),
        ("Speed", check_speed(settings.device), "Mend the above, or try --device cpu."),
    ):
        try:
            yield from findings
        except Exception as error:  # a broken library can fail in any way
            yield Finding(topic, f"{type(error).__name__}: {error}", remedy, "BROKEN")
