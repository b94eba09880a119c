"""The feature files of CLAM, TRIDENT, STAMP and Slideflow, and the positions of their tiles."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgcidl._errors import SlideError
from pgcidl._names import EMBEDDINGS_FOLDER, is_tensor_file
from pgcidl._units import Geometry, SlidePx
from pgcidl.encoders.spec import EMBEDDINGS
from pgcidl.features import arrays
from pgcidl.features.tensor_files import as_array, load_tensor_file

Features = NDArray[np.float32]
Points = NDArray[np.float64]

UNNAMED = "an unnamed encoder"
FEATURE_KEYS = ("features", "feats")
_OLD_STAMP_PX = 224
_OLD_STAMP_UM = 256


@dataclass(frozen=True)
class Foreign:
    """The content of another tool's feature file.

    `points` (N, 2) are top-left corners in level-0 pixels, unless a flag says otherwise.
    `side` is a tile's in the same unit. `made_with` has all that the file says of its encoder
    and tiles, so two files that differ in it do not belong together.
    """

    tool: str
    features: Features
    points: Points | None = None
    made_with: str = UNNAMED
    side: float | None = None
    tile_um: float | None = None
    extent: tuple[int, int] | None = None
    in_microns: bool = False
    centres: bool = False


@dataclass(frozen=True)
class Placed:
    """Top-left corners (N, 2) in level-0 pixels, and each tile's (column, row) in the grid."""

    geometry: Geometry
    coords: NDArray[np.int64]
    cells: NDArray[np.int64]
    is_moved: bool = False  # because some tiles lay wholly before the origin


def read_foreign(path: Path) -> Foreign:
    if is_tensor_file(path.name):
        return _from_tensor(path)
    with arrays.opened(path) as file:
        key = next((key for key in FEATURE_KEYS if key in file), None)
        if key is None:
            raise SlideError(
                "unsupported",
                f"{path.name} has no dataset named features or feats. Give the folder that the "
                "tool's feature extraction wrote.",
            )
        features = arrays.features_in(path, arrays.dataset(file, key))
        coords = arrays.dataset(file, "coords") if "coords" in file else None
        if _is_embedding(path, file[key], coords):
            return _embedding(path, features, file.attrs, {} if coords is None else coords.attrs)
        points = None if coords is None else arrays.points_in(path, coords, len(features))
        if key == "feats":
            return _stamp(path, file, features, points)
        if coords is None:
            return Foreign("hdf5", features)
        if "patch_size_level0" in coords.attrs or "encoder" in file[key].attrs:
            return _trident(file[key].attrs, coords.attrs, features, points)
        return Foreign("clam", features, points, side=_clam_side(path, coords.attrs))


def place_tiles(bag: Foreign, mpp: float | None) -> Placed | None:
    """Position the tiles, if possible. An unstated tile size is the step between neighbours."""
    if bag.points is None:
        return None
    step = arrays.spacing(bag.points)
    side = bag.side or (bag.tile_um / mpp if bag.tile_um and mpp else step)
    if side is None or (step is None and len(bag.points) > 1):
        return None
    corners = bag.points - side / 2 if bag.centres else bag.points
    before = np.where(corners.min(0) <= -side, corners.min(0), 0)
    corners = corners - before
    # Overlapping tiles are closer than their side. A third of a step absorbs rounding.
    step = max(1, min(step or side, side))
    cells = np.floor((corners - corners.min(0)) / step + 1 / 3).astype(np.int64)
    stays_in_microns = bag.in_microns and mpp is None
    scale = 1 / mpp if bag.in_microns and mpp else 1
    coords = np.rint(corners * scale).astype(np.int64)
    side_px = SlidePx(max(1, round(side * scale)))
    extent = bag.extent or coords.max(0) + side_px
    width, height = np.maximum(extent, coords.max(0).clip(0) + 1).tolist()
    geometry = Geometry(width, height, 1.0 if stays_in_microns else mpp, side_px, stays_in_microns)
    return Placed(geometry, coords, cells, bool(before.any()))


def _is_embedding(path: Path, stored: Any, coords: Any) -> bool:
    """Whether it is surely one vector for the slide. TRIDENT stores all tiles' coords beside it."""
    if stored.ndim == 1:
        return True
    has_many_tiles = coords is not None and coords.size > 2
    is_filed_so = path.absolute().parent.name.startswith(EMBEDDINGS_FOLDER)
    return stored.shape[-2] == 1 and (has_many_tiles or is_filed_so)


def _embedding(path: Path, features: Features, stated: Any, tiling: Any) -> Foreign:
    """TRIDENT names the slide encoder only in the folder that it wrote to."""
    folder = path.absolute().parent.name
    tool = "tensor" if is_tensor_file(path.name) else "hdf5"
    name = _text(stated["encoder"]) if "encoder" in stated else UNNAMED
    if folder.startswith(EMBEDDINGS_FOLDER):
        name = folder.removeprefix(EMBEDDINGS_FOLDER)
        if "patch_size" in tiling:
            tool = "trident"
            name = _trident_name(name, tiling)
    return Foreign(tool, features, made_with=EMBEDDINGS + name)


def _clam_side(path: Path, attributes: Any) -> float | None:
    """A tile's side in level-0 pixels. CLAM may keep it in the `patches` folder nearby."""
    if "patch_size" in attributes and "downsample" in attributes:
        return float(attributes["patch_size"] * int(np.ravel(attributes["downsample"])[0]))
    if path.parent.name == "patches":
        return None
    for folder in path.absolute().parents[1:3]:
        patches = folder / "patches" / path.name
        if patches.is_file():
            with arrays.opened(patches) as file:
                return _clam_side(patches, file["coords"].attrs)
    return None


def _trident(stated: Any, tiling: Any, features: Features, points: Points | None) -> Foreign:
    found = Foreign("trident", features, points, side=_number(tiling.get("patch_size_level0")))
    if "level0_width" in tiling:
        found = replace(found, extent=(int(tiling["level0_width"]), int(tiling["level0_height"])))
    if "encoder" not in stated:
        return found
    return replace(found, made_with=_trident_name(_text(stated["encoder"]), tiling))


def _trident_name(encoder: str, tiling: Any) -> str:
    size = _text(tiling.get("patch_size"))
    zoom = _text(tiling.get("target_magnification"))
    return f"{encoder} (TRIDENT, {size} px at {zoom}×)"


def _stamp(path: Path, file: Any, features: Features, points: Points | None) -> Foreign:
    stated = file.attrs
    tile_um = _number(stated.get("tile_size_um"))
    if tile_um is None and _text(stated.get("unit")) == "um":
        tile_um = _number(stated.get("tile_size"))
    if tile_um is None and points is not None:
        if round(_number(stated.get("tile_size")) or arrays.spacing(points) or 0) == _OLD_STAMP_PX:
            tile_um = _old_stamp_um(path)
            points = points * tile_um / _OLD_STAMP_PX
            if "augmented" in file or _text(stated.get("extractor")).startswith("STAMP-extract"):
                points = _x_before_y(points)
        else:
            points = None  # in a unit that nothing states
    name = UNNAMED
    if "extractor" in stated or tile_um:
        name = f"{_text(stated.get('extractor'))} (STAMP, {_text(tile_um)} µm)"
    return Foreign("stamp", features, points, name, tile_um, tile_um, in_microns=True)


def _x_before_y(points: Points) -> Points:
    """STAMP 1 stores (y, x) for a slide that it read from its JPEG cache, and does not say so.

    It always goes through a slide row by row, so y is the value that never falls.
    """
    first_falls, second_falls = ((steps < 0).any() for steps in np.diff(points.T))
    return points[:, ::-1] if second_falls and not first_falls else points


def _old_stamp_um(path: Path) -> float:
    """STAMP 1 steps by 224 whatever a tile's size, which it keeps in the folder's info.json."""
    info = path.with_name("info.json")
    if not info.is_file():
        return _OLD_STAMP_UM
    with arrays.reporting_damage(info):
        return _number(json.loads(info.read_bytes()).get("microns")) or _OLD_STAMP_UM


def _from_tensor(path: Path) -> Foreign:
    """CLAM's bare tensor, or TRIDENT's or Slideflow's with the files that give its positions."""
    content = load_tensor_file(path)
    with arrays.reporting_damage(path):
        named = content if isinstance(content, dict) else {"features": content}
        tensor = next((named[key] for key in FEATURE_KEYS if key in named), None)
        stored = as_array(path, tensor)
        features = arrays.features_in(path, stored)
        corners = as_array(path, named["coords"]) if "coords" in named else None
        if _is_embedding(path, stored, corners):
            return _embedding(path, features, {}, {})
        if corners is not None:
            return Foreign("tensor", features, arrays.points_in(path, corners, len(features)))
        patches = path.absolute().parent.parent / "patches" / f"{path.stem}_patches.h5"
        if patches.is_file():
            with arrays.opened(patches) as file:
                coords = arrays.dataset(file, "coords")
                points = arrays.points_in(path, coords, len(features))
                return _trident({}, coords.attrs, features, points)
        found = Foreign("tensor", features)
        for suffix in (".index.npz", ".index.npy"):
            index = path.with_name(path.stem + suffix)
            if index.is_file():
                points = arrays.points_in(index, _load_index(index), len(features))
                found = Foreign("slideflow", features, points, centres=True)
    config = path.with_name("bags_config.json")
    return _with_slideflow_config(found, config) if config.is_file() else found


def _load_index(path: Path) -> NDArray[Any]:
    loaded = np.load(path, allow_pickle=False, mmap_mode="r")
    if isinstance(loaded, np.ndarray):
        return loaded
    with loaded:
        return loaded["arr_0"]


def _with_slideflow_config(found: Foreign, path: Path) -> Foreign:
    with arrays.reporting_damage(path):
        config = json.loads(path.read_bytes())
        extractor = config["extractor"]
        size = config["tile_um"]
        name = str(extractor["class"]).rpartition(".")[2]
        rest = json.dumps([extractor.get("kwargs"), config.get("normalizer")], sort_keys=True)
        settings = hashlib.sha256(rest.encode()).hexdigest()[:8]
        # The size may also be a magnification, such as "10x".
        tile_um = None if isinstance(size, str) else _number(size)
        tiles = f"{config['tile_px']} px for {_text(size)}{' µm' if tile_um else ''}"
    made_with = f"{name} (Slideflow, {tiles}, settings {settings})"
    return replace(found, tool="slideflow", made_with=made_with, tile_um=tile_um)


def _number(value: Any) -> float | None:
    if value is not None and not 0 < float(value) < 1e9:
        raise ValueError(f"{value} is not a size")
    return None if value is None else float(value)


def _text(value: Any) -> str:
    if isinstance(value, int | float | np.number):
        return f"{value:g}"
    if isinstance(value, bytes):
        return value.decode()
    return "?" if value is None else str(value)
