"""One slide's features as HDF5, with `features` and `coords` laid out as CLAM has them."""

import dataclasses
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pgcidl._atomic import atomic_path
from pgcidl._errors import PgcidlError, SlideError
from pgcidl._records import parse_record
from pgcidl._units import Geometry, Tiling
from pgcidl.encoders.spec import EncoderIdentity

FORMAT = 1
_HEADER = "pgcidl"


@dataclass(frozen=True)
class FeatureHeader:
    """How the features were made, and from what. `source` is the slide's path at the time."""

    encoder: EncoderIdentity
    precision: str
    tiling: Tiling
    geometry: Geometry
    tiles: int
    slide_sha256: str
    source: str
    bounds_origin: tuple[int, int] = (0, 0)
    encoder_saw_slide: bool = False


def write_feature_file(
    path: Path,
    header: FeatureHeader,
    features: NDArray[np.float32],
    coords: NDArray[np.int64],
    thumbnail: Image.Image,
) -> None:
    jpeg = io.BytesIO()
    thumbnail.save(jpeg, "JPEG", quality=85)
    with atomic_path(path) as partial, h5py.File(partial, "w") as file:
        file["features"] = features
        file["coords"] = coords
        file["thumbnail"] = np.frombuffer(jpeg.getvalue(), np.uint8)
        _write_header(file, header)


def copy_feature_file(original: Path, path: Path, source: str) -> None:
    """Copy the file, naming `source` as its slide."""
    header = dataclasses.replace(read_header(original), source=source)
    with _opened(original) as old, atomic_path(path) as partial, h5py.File(partial, "w") as new:
        for name in old:
            old.copy(name, new)
        _write_header(new, header)


def read_header(path: Path) -> FeatureHeader:
    """The header, once the arrays are seen to have the shapes that it states."""
    with _opened(path) as file:
        if _HEADER not in file.attrs:
            raise SlideError(
                "unsupported",
                f"{path.name} was not made by `pgcidl extract`. Give the slide itself instead.",
            )
        try:
            header = parse_record(file.attrs[_HEADER], FeatureHeader, FORMAT, path)
        except PgcidlError as error:
            raise SlideError("unreadable", str(error)) from error
        shapes = file["features"].shape, file["coords"].shape
    if not header.tiles or shapes != ((header.tiles, header.encoder.width), (header.tiles, 2)):
        raise SlideError(
            "bad_features",
            f"{path.name} should hold {header.tiles} tiles of {header.encoder.width} values, but "
            f"its features are {shapes[0]} and its coords {shapes[1]}. Extract it again.",
        )
    return header


def read_bag(path: Path) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Features (N, D) and level-0 coordinates (N, 2)."""
    with _opened(path) as file:
        features, coords = file["features"][()], file["coords"][()]
    if not np.isfinite(features).all():
        raise SlideError(
            "bad_features", f"{path.name} holds values that are not finite. Extract it again."
        )
    return features.astype(np.float32, copy=False), coords.astype(np.int64, copy=False)


def read_thumbnail(path: Path) -> Image.Image:
    with _opened(path) as file:
        return Image.open(io.BytesIO(file["thumbnail"][()]), formats=["JPEG"]).convert("RGB")


def _write_header(file: h5py.File, header: FeatureHeader) -> None:
    file.attrs[_HEADER] = json.dumps({"format": FORMAT, **dataclasses.asdict(header)})


@contextmanager
def _opened(path: Path) -> Iterator[h5py.File]:
    try:
        # Files never change once renamed into place, and many network drives cannot lock.
        file = h5py.File(path, "r", locking=False)
    except OSError as error:
        raise _damaged(path) from error
    with file:
        try:
            yield file
        except KeyError as error:
            raise _damaged(path) from error


def _damaged(path: Path) -> SlideError:
    return SlideError(
        "unreadable", f"{path.name} is cut off or is not a feature file. Extract it again."
    )
