"""Formats whose libraries give arrays of samples: OME-Zarr, and Olympus VSI through slideio."""

import functools
import importlib
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgcidl._errors import SlideError
from pgcidl.slides.formats.scenes import Scenes, StoredImage
from pgcidl.slides.pyramid import DamageError, Pixels, Point, Pyramid, Size, not_brightfield

_DEPTHS = 8, 10, 12, 14, 16
_SAMPLE_PX = 2048
_SMALLEST_LEVEL_PX = 512
_RGB = ["FF0000", "00FF00", "0000FF"]
_MICRONS_IN = {
    "nanometer": 1e-3,
    "micrometer": 1.0,
    "millimeter": 1e3,
    "centimeter": 1e4,
    "meter": 1e6,
}


class ArrayPyramid(Pyramid):
    """A pyramid whose `read(level, corner, size)` gives samples (H, W, 3) of 8 or 16 bits."""

    def __init__(self, sizes: Sequence[Size], read: Callable[[int, Point, Size], Any]) -> None:
        super().__init__(sizes)
        self._read = read

    @functools.cached_property
    def _depth(self) -> int:
        width, height = (min(side, _SAMPLE_PX) for side in self.sizes[-1])
        return depth_of(self._read(len(self.sizes) - 1, (0, 0), (width, height)))

    def region(self, level: int, corner: Point, size: Size) -> Pixels:
        pixels = np.full((size[1], size[0], 3), 255, np.uint8)
        width, height = np.minimum(size, np.subtract(self.sizes[level], corner)).tolist()
        if width > 0 and height > 0:
            try:
                samples = np.asarray(self._read(level, corner, (width, height)))
                depth = 8 if samples.itemsize == 1 else self._depth
            except Exception as error:  # each codec has its own errors
                raise DamageError(error) from error
            pixels[:height, :width] = as_bytes(samples, depth)
        return pixels


def depth_of(sample: NDArray[Any]) -> int:
    """The bits that a camera filled. A brightfield image's brightest parts are near the top."""
    needed = int(np.percentile(sample, 99.9)).bit_length()
    return next(depth for depth in _DEPTHS if depth >= needed)


def as_bytes(samples: NDArray[Any], depth: int) -> Pixels:
    return samples if samples.itemsize == 1 else (samples >> (depth - 8)).clip(0, 255).astype("u1")


def rgb_order(colours: Sequence[str]) -> list[int]:
    """The red, green and blue channels, by their stated hex `colours` or else in file order."""
    colours = [colour.upper() for colour in colours]
    return [*map(colours.index, _RGB)] if sorted(colours) == sorted(_RGB) else [0, 1, 2]


def open_with_slideio(path: Path) -> Pyramid:
    """Open a file with the slideio driver that its extension names."""
    slideio = _extra("slideio", path)
    kind = path.suffix[1:].lower()
    slide = slideio.open_slide(str(path), kind.upper())
    lock = threading.Lock()

    def read(scene: Any, plane: int, level: int, corner: Point, size: Size) -> Any:
        block = tuple(length * 2**level for length in (*corner, *size))
        with lock:
            return scene.read_block(block, size=size, slices=(plane, plane + 1))

    def planes(scene: Any) -> list[Pyramid]:
        if scene.num_channels != 3 or scene.get_channel_data_type(0) not in ("u1", "u2"):
            raise not_brightfield(path.name)
        sizes = [scene.size]
        while min(sizes[-1]) >= 2 * _SMALLEST_LEVEL_PX:  # slideio picks the stored level itself
            sizes.append((sizes[-1][0] // 2, sizes[-1][1] // 2))
        numbers = range(max(1, scene.num_z_slices))
        return [ArrayPyramid(sizes, functools.partial(read, scene, plane)) for plane in numbers]

    images = []
    for scene in map(slide.get_scene, range(slide.num_scenes)):
        across, down = (1e6 * metres for metres in scene.resolution)
        mpp = (across, down) if across and down else None
        images.append(StoredImage(scene.name, scene.size, mpp, functools.partial(planes, scene)))
    return Scenes(kind, images, slide.close)


def open_ome_zarr(path: Path) -> Pyramid:
    """Open OME-Zarr 0.4 or 0.5, with one image or with bioformats2raw's several."""
    root = _extra("zarr", path).open_group(path, mode="r")
    numbers = sorted(filter(str.isdecimal, root.group_keys()), key=int)
    groups = [root] if "multiscales" in _metadata(root) else [root[name] for name in numbers]
    if not groups:
        raise ValueError("it holds no OME image")
    return Scenes("ome-zarr", [_zarr_image(path.name, group) for group in groups], root.store.close)


def _metadata(group: Any) -> dict[str, Any]:
    return dict(group.attrs.get("ome", group.attrs))


def _zarr_image(name: str, group: Any) -> StoredImage:
    stated = _metadata(group)["multiscales"][0]
    axes = [axis["name"].lower() for axis in stated["axes"]]
    x, y = map(axes.index, "xy")
    scale = np.ones(len(axes))
    for owner in (stated["datasets"][0], stated):
        for step in owner.get("coordinateTransformations", ()):
            scale *= step.get("scale", 1)
    microns = scale * [_MICRONS_IN.get(axis.get("unit"), 0) for axis in stated["axes"]]
    mpp = (float(microns[x]), float(microns[y])) if microns[x] and microns[y] else None
    levels = [group[dataset["path"]] for dataset in stated["datasets"]]
    sizes = [(level.shape[x], level.shape[y]) for level in levels]
    extent = dict(zip(axes, levels[0].shape, strict=True))
    channels = _metadata(group).get("omero", {}).get("channels", ())
    rgb = rgb_order([str(channel.get("color")) for channel in channels])
    image_axes = [axis for axis in axes if axis in ("y", "x", "c")]

    def read(plane: int, level: int, corner: Point, size: Size) -> NDArray[Any]:
        left, top = corner
        index = {"x": slice(left, left + size[0]), "y": slice(top, top + size[1]), "c": slice(3)}
        if plane:
            index["z"] = plane * levels[level].shape[axes.index("z")] // extent["z"]
        samples = levels[level][tuple(index.get(axis, 0) for axis in axes)]
        return samples.transpose([image_axes.index(axis) for axis in "yxc"])[..., rgb]

    def planes() -> list[Pyramid]:
        if extent.get("c") != 3 or levels[0].dtype.str[1:] not in ("u1", "u2"):
            raise not_brightfield(name)
        return [ArrayPyramid(sizes, functools.partial(read, z)) for z in range(extent.get("z", 1))]

    return StoredImage(str(stated.get("name", "")), sizes[0], mpp, planes)


def _extra(library: str, path: Path) -> Any:
    """Import an optional reader, whose extra has the library's name."""
    try:
        return importlib.import_module(library)
    except ImportError:
        cause = f"{path.name} needs a reader that is not installed."
        remedy = f"Install it with: pip install 'pgcidl[{library}]'"
        raise SlideError("unsupported", f"{cause} {remedy}") from None
