"""One slide's features as HDF5, with `features` and `coords` laid out as CLAM has them."""

import dataclasses
import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pgcidl._atomic import write_bytes
from pgcidl._errors import PgcidlError, SlideError
from pgcidl._names import is_tensor_file
from pgcidl._units import Geometry, Tiling
from pgcidl.encoders.spec import EncoderIdentity
from pgcidl.features import arrays
from pgcidl.formats import FEATURES
from pgcidl.slides.left_out import LeftOut
from pgcidl.slides.stain import StainMap

_HEADER = "pgcidl"


@dataclass(frozen=True)
class FeatureHeader:
    """How the features were made, and from what. `source` is the slide's path at the time.

    Tiles without positions have no `geometry`. `tiles_sha256` covers which tiles were chosen.
    """

    encoder: EncoderIdentity
    precision: str
    tiling: Tiling
    geometry: Geometry | None
    tiles: int
    slide_sha256: str
    source: str
    bounds_origin: tuple[int, int] = (0, 0)
    encoder_saw_slide: bool = False
    tiles_sha256: str = ""
    damaged_tiles: int = 0
    stain: StainMap | None = None
    left_out: dict[str, LeftOut] = field(default_factory=dict, compare=False)


def write_feature_file(
    path: Path,
    header: FeatureHeader,
    features: NDArray[np.float32],
    coords: NDArray[np.int64],
    thumbnail: Image.Image | None,
) -> None:
    datasets: dict[str, Any] = {"features": features}
    # A tile folder's image numbers must not pass for positions.
    datasets["coords" if header.geometry else "images"] = coords
    if thumbnail:
        thumbnail.save(jpeg := io.BytesIO(), "JPEG", quality=85)
        datasets["thumbnail"] = np.frombuffer(jpeg.getvalue(), np.uint8)
    _write(path, header, datasets)


def copy_feature_file(original: Path, path: Path, header: FeatureHeader) -> None:
    with arrays.opened(original) as file:
        _write(path, header, {name: file[name][()] for name in file})


def is_own(path: Path) -> bool:
    if is_tensor_file(path.name):
        return False
    with arrays.opened(path) as file:
        return _HEADER in file.attrs


def read_header(path: Path) -> FeatureHeader:
    """Read the header, and check that the arrays have the shapes that it states."""
    with arrays.opened(path) as file:
        try:
            header = FEATURES.parse(file.attrs[_HEADER], FeatureHeader, path)
        except PgcidlError as error:
            raise SlideError("unreadable", str(error)) from error
        shapes = arrays.dataset(file, "features").shape, _positions(file).shape
    if not header.tiles or shapes != ((header.tiles, header.encoder.width), (header.tiles, 2)):
        raise SlideError(
            "bad_features",
            f"{path.name} should hold {header.tiles} tiles of {header.encoder.width} values, but "
            f"its features are {shapes[0]} and its coords {shapes[1]}. Extract it again.",
        )
    return header


def read_bag(path: Path) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Features (N, D) and level-0 coordinates (N, 2)."""
    with arrays.opened(path) as file:
        return arrays.features_in(path, arrays.dataset(file, "features")), _coords(path, file)


def read_coords(path: Path) -> NDArray[np.int64]:
    with arrays.opened(path) as file:
        return _coords(path, file)


def read_thumbnail(path: Path) -> bytes:
    """The thumbnail, as the content of a JPEG file."""
    with arrays.opened(path) as file:
        jpeg = arrays.dataset(file, "thumbnail")[()].tobytes()
        Image.open(io.BytesIO(jpeg), formats=["JPEG"]).load()  # so that damage is reported here
        return jpeg


def _coords(path: Path, file: h5py.File) -> NDArray[np.int64]:
    return arrays.points_in(path, _positions(file), len(file["features"])).astype(np.int64)


def _positions(file: h5py.File) -> h5py.Dataset:
    return arrays.dataset(file, "images" if "images" in file else "coords")


def _write(path: Path, header: FeatureHeader, datasets: dict[str, Any]) -> None:
    """Build the file in memory and then write it, as HDF5 does not recover from a full disk."""
    with h5py.File(content := io.BytesIO(), "w") as file:
        file.update(datasets)
        file.attrs[_HEADER] = FEATURES.dumps(dataclasses.asdict(header))
    write_bytes(path, content.getbuffer())
