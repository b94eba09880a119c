"""Reading OME-Zarr 0.4 and 0.5, with one image or with bioformats2raw's several."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgcidl.slides.formats.arrays import ArrayPyramid
from pgcidl.slides.formats.scenes import Scenes, StoredImage
from pgcidl.slides.pyramid import Pyramid, needs_extra, not_brightfield

_MICRONS_IN = {
    "nanometer": 1e-3,
    "micrometer": 1.0,
    "millimeter": 1e3,
    "centimeter": 1e4,
    "meter": 1e6,
}
_COLOURS = ["FF0000", "00FF00", "0000FF"]


def open_ome_zarr(path: Path) -> Pyramid:
    try:
        import zarr
    except ImportError:
        raise needs_extra(path.name, "zarr") from None
    root = zarr.open_group(path, mode="r")
    numbers = sorted((name for name in root.group_keys() if name.isdecimal()), key=int)
    groups = [root] if "multiscales" in _metadata(root) else [root[name] for name in numbers]
    if not groups:
        raise ValueError("it holds no OME image")
    return Scenes("ome-zarr", [_described(path.name, group) for group in groups], root.store.close)


def _metadata(group: Any) -> dict[str, Any]:
    return dict(group.attrs.get("ome", group.attrs))


def _described(name: str, group: Any) -> StoredImage:
    stated = _metadata(group)["multiscales"][0]
    axes, scale = [axis["name"].lower() for axis in stated["axes"]], np.ones(len(stated["axes"]))
    for owner in (stated["datasets"][0], stated):
        for step in owner.get("coordinateTransformations", ()):
            scale *= step.get("scale", 1)
    x, y = map(axes.index, "xy")
    across, down = (
        float(scale[n] * _MICRONS_IN.get(stated["axes"][n].get("unit"), 0)) for n in (x, y)
    )
    levels = [group[dataset["path"]] for dataset in stated["datasets"]]
    sizes = [(a.shape[x], a.shape[y]) for a in levels]
    extent = dict(zip(axes, levels[0].shape, strict=True))
    channels = _metadata(group).get("omero", {}).get("channels", ())
    colours = [str(channel.get("color")).upper() for channel in channels]
    order = [*map(colours.index, _COLOURS)] if sorted(colours) == sorted(_COLOURS) else [0, 1, 2]

    def read(depth: int, level: int, left: int, top: int, width: int, height: int) -> NDArray[Any]:
        spans = {"x": slice(left, left + width), "y": slice(top, top + height), "c": slice(3)}
        at = spans | {
            "z": depth * levels[level].shape[axes.index("z")] // extent["z"] if depth else 0
        }
        samples = levels[level][tuple(at.get(axis, 0) for axis in axes)]
        return samples.transpose([[a for a in axes if a in spans].index(a) for a in "yxc"])[
            ..., order
        ]

    def planes() -> list[Pyramid]:
        if extent.get("c") != 3 or levels[0].dtype.str[1:] not in ("u1", "u2"):
            raise not_brightfield(name)
        return [ArrayPyramid(sizes, functools.partial(read, z)) for z in range(extent.get("z", 1))]

    mpp = (across, down) if across and down else None
    return StoredImage(str(stated.get("name", "")), sizes[0], mpp, planes)
