"""One slide's features as HDF5, with `features` and `coords` laid out as CLAM has them."""

import dataclasses
import io
import math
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
from pgcidl.encoders.cell_code import CellCode, CodeShape
from pgcidl.encoders.spec import EncoderIdentity
from pgcidl.features import arrays
from pgcidl.formats import FEATURES
from pgcidl.outlines.regions import Region
from pgcidl.slides.colour import StainMap
from pgcidl.slides.tileset import LeftOut

_HEADER = "pgcidl"
_CELLS = "cell_"  # starts the name of each array of the cells' code


@dataclass(frozen=True)
class FeatureHeader:
    """How the features were made, and from what. `source` is the slide's path at the time.

    Tiles without positions have no `geometry`. `tiles_sha256` covers which tiles were chosen.
    A file with `cells` also holds their code, for fine maps. One with a `region` has only
    that part of its slide.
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
    cells: CodeShape | None = None
    region: Region | None = None


def write_feature_file(
    path: Path,
    header: FeatureHeader,
    features: NDArray[np.float32],
    coords: NDArray[np.int64],
    thumbnail: Image.Image | None,
    cells: CellCode | None = None,
) -> None:
    datasets: dict[str, Any] = {"features": features}
    # A tile folder's image numbers must not pass for positions.
    datasets["coords" if header.geometry else "images"] = coords
    if thumbnail:
        jpeg = io.BytesIO()
        thumbnail.save(jpeg, "JPEG", quality=85)
        datasets["thumbnail"] = np.frombuffer(jpeg.getvalue(), np.uint8)
    if cells:
        datasets |= {_CELLS + name: getattr(cells, name) for name in _cell_arrays(header)}
    _write(path, header, datasets)


def copy_feature_file(original: Path, path: Path, header: FeatureHeader) -> None:
    """Copy a file under another header, and without its cells if that header has none."""
    with arrays.opened(original) as file:
        names = [name for name in file if header.cells or not name.startswith(_CELLS)]
        # The features stay first, where they were written.
        names.sort(key=lambda name: name != "features")
        _write(path, header, {name: file[name][()] for name in names})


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
        if header.cells and not _holds_cells(file, header, header.cells):
            raise _damaged_cells(path)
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


def read_cells(path: Path) -> CellCode:
    """The code of the cells. It goes by the file's own header, as the cache may have a new file."""
    header = read_header(path)
    if not (header.cells and header.geometry):
        raise SlideError("changed", f"{path.name} has lost its cells. Run the command again.")
    for shape, _ in _cell_arrays(header).values():
        arrays.check_shape(path, (shape[0], math.prod(shape[1:])))
    with arrays.opened(path) as file:
        parts = {name: arrays.dataset(file, _CELLS + name)[()] for name in _cell_arrays(header)}
        grid = _coords(path, file) // header.geometry.side_px
    code = CellCode(header.cells, **parts)
    is_on_grid = (grid >= 0).all() and (grid[:, ::-1] < header.geometry.grid_shape).all()
    if not is_on_grid or not (np.abs(code.directions) < arrays.MAX_VALUE).all():
        raise _damaged_cells(path)
    return code


def read_coords(path: Path) -> NDArray[np.int64]:
    with arrays.opened(path) as file:
        return _coords(path, file)


def read_thumbnail(path: Path) -> bytes:
    """The thumbnail, as the content of a JPEG file."""
    with arrays.opened(path) as file:
        jpeg = arrays.dataset(file, "thumbnail")[()].tobytes()
        Image.open(io.BytesIO(jpeg), formats=["JPEG"]).load()  # so that damage is reported here
        return jpeg


def _cell_arrays(header: FeatureHeader) -> dict[str, tuple[tuple[int, ...], type]]:
    assert header.cells
    return header.cells.arrays(header.tiles, header.encoder.width)


def _holds_cells(file: h5py.File, header: FeatureHeader, cells: CodeShape) -> bool:
    """Whether the sizes make sense, and the arrays have them."""
    if min(dataclasses.astuple(cells)) < 1 or cells.side % cells.places:
        return False
    if not (header.geometry and header.geometry.mpp):
        return False
    for name, (shape, dtype) in _cell_arrays(header).items():
        stored = arrays.dataset(file, _CELLS + name)
        if stored.shape != shape or stored.dtype != dtype:
            return False
    return True


def _damaged_cells(path: Path) -> SlideError:
    return SlideError("bad_features", f"The cells in {path.name} are damaged. Extract it again.")


def _coords(path: Path, file: h5py.File) -> NDArray[np.int64]:
    return arrays.points_in(path, _positions(file), len(file["features"])).astype(np.int64)


def _positions(file: h5py.File) -> h5py.Dataset:
    return arrays.dataset(file, "images" if "images" in file else "coords")


def _write(path: Path, header: FeatureHeader, datasets: dict[str, Any]) -> None:
    """Build the file in memory and then write it, as HDF5 does not recover from a full disk."""
    content = io.BytesIO()
    with h5py.File(content, "w") as file:
        file.update(datasets)
        file.attrs[_HEADER] = FEATURES.dumps(dataclasses.asdict(header))
    write_bytes(path, content.getbuffer())
