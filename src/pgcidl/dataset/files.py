"""Finding the slides, tile folders or feature files under the paths that a user gives."""

import functools
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pgcidl._console import log
from pgcidl._errors import PgcidlError
from pgcidl._images import CONVERT
from pgcidl._names import (
    EMBEDDINGS_FOLDER,
    FEATURE_SUFFIXES,
    IMAGE_SUFFIXES,
    READABLE_SUFFIXES,
    SLIDE_SUFFIXES,
    TILE_SUFFIXES,
    ZARR_SUFFIXES,
    data_folder_of,
    is_feature_file,
    slide_id_of,
    some_of,
    without_suffix,
)
from pgcidl._notices import Notices
from pgcidl.slides.formats.dicom import is_dicom

# Tables, outlines, notes and the like, which nobody takes for slides.
_COMPANIONS = (
    *(".csv", ".tsv", ".txt", ".xlsx", ".xls"),
    *(".json", ".geojson", ".xml", ".ndpa", ".annotations", ".qpproj", ".qpdata"),
    *(".md", ".pdf", ".html", ".log", ".toml", ".yaml", ".yml", ".py", ".sh", ".ipynb", ".md5"),
    *(".db", ".ini", ".opt", ".parcel", ".index.npz", ".index.npy"),
    *("dicomdir", "license", "readme"),
)


def find_files(
    inputs: Sequence[Path],
    notices: Notices,
    skip: Sequence[Path] = (),
    *,
    tile_folders: bool = False,
) -> list[Path]:
    """List the input files, sorted. Folders in `skip` and earlier runs' outputs are left out."""
    found: dict[tuple[Path, str], Path] = {}
    resolved = functools.cache(Path.resolve)
    visited: set[Path] = set()
    unread: list[str] = []
    for given in inputs:
        if not given.exists():
            raise PgcidlError(f"{given} does not exist. Check the path.")
        given = given.resolve() if given.name in ("", "..") else given
        is_folder = given.is_dir() and not _ends(given.name, ZARR_SUFFIXES)
        folders = list(_search(given, skip, visited, notices)) if is_folder else []
        if tile_folders:
            paths = [folder for folder, names in folders if _any_ends(names, TILE_SUFFIXES)]
        else:
            paths = _slides_and_bags(given, folders, notices) if is_folder else [given]
            unread += _unread(folders)
        for path in paths:
            # A link keeps its own name, which may be the one that the table uses.
            found.setdefault((resolved(path.parent), path.name), path)
    notices.about(
        "unread_files",
        unread,
        "Files of a kind that pgcidl does not read are left out",
        f"If one is a slide, {CONVERT}.",
    )
    where = ", ".join(map(str, inputs))
    if not found and tile_folders:
        raise PgcidlError(
            f"There is no folder of tile images in {where}. Leave out --tile-folders."
        )
    if not found:
        raise PgcidlError(
            f"There are no slides or feature files in {where}. Slides end in "
            f"{', '.join(READABLE_SUFFIXES)}, and feature files in {', '.join(FEATURE_SUFFIXES)}."
        )
    stores = {path for path in found.values() if _is_spatial_data(path)}
    if stores and len(stores) < len(found):
        names = some_of(sorted(path.name for path in stores))
        log.info(f"These hold results of LazySlide or SpatialData, and are left out: {names}.")
        return sorted(set(found.values()) - stores)
    return sorted(found.values())


def _is_spatial_data(path: Path) -> bool:
    """Whether this is a Zarr store of outlines and tables about a slide, and no slide itself."""
    if not _ends(path.name, ZARR_SUFFIXES):
        return False
    attributes = {}
    with suppress(OSError, ValueError, TypeError, RecursionError):  # Zarr 2
        attributes.update(json.loads((path / ".zattrs").read_bytes()))
    with suppress(OSError, ValueError, TypeError, RecursionError, LookupError):  # Zarr 3
        attributes.update(json.loads((path / "zarr.json").read_bytes())["attributes"])
    if attributes.keys() & {"ome", "multiscales", "bioformats2raw.layout"}:
        return False
    has_elements = any((path / name).is_dir() for name in ("shapes", "tables", "images"))
    return has_elements or "spatialdata_attrs" in attributes


def _slides_and_bags(
    root: Path, folders: list[tuple[Path, list[str]]], notices: Notices
) -> list[Path]:
    """Pick the slides and feature files, without the previews and .pt copies of feature files."""
    paths: list[Path] = []
    for folder, names in folders:
        endings: tuple[str, ...] = SLIDE_SUFFIXES
        if _any_ends(names, (".vms", ".vmu")):  # their pixels are JPEG files
            endings = tuple(set(endings) - set(IMAGE_SUFFIXES))
        if folder == root or folder.name != "patches":  # CLAM and TRIDENT keep only coords there
            endings += FEATURE_SUFFIXES
        paths += [folder / n for n in names if _ends(n, endings) or is_dicom(folder / n)]
    paths = _without_spare_embeddings(root, paths, notices)
    bags = {slide_id_of(path.name) for path in paths if is_feature_file(path.name)}
    hdf5 = {slide_id_of(path.name) for path in paths if _ends(path.name, (".h5",))}
    return [
        path
        for path in paths
        if not (_ends(path.name, IMAGE_SUFFIXES) and without_suffix(path.name) in bags)
        and not (_ends(path.name, (".pt",)) and slide_id_of(path.name) in hdf5)
    ]


def _without_spare_embeddings(root: Path, paths: list[Path], notices: Notices) -> list[Path]:
    """Leave out the slide embeddings in a TRIDENT job, unless all else there is pictures."""
    embeddings = {
        path
        for path in paths
        if path.parent != root and path.parent.name.startswith(EMBEDDINGS_FOLDER)
    }
    others = [path for path in paths if path not in embeddings]
    if not embeddings or all(_ends(path.name, IMAGE_SUFFIXES) for path in others):
        return paths
    folders = some_of(sorted({str(path.parent.relative_to(root)) for path in embeddings}))
    notices.note(
        "embeddings_left_out",
        f"The input has tile features or slides, so the slide embeddings in {folders} are left "
        "out. To use them, name their folder alone.",
    )
    return others


def _unread(folders: list[tuple[Path, list[str]]]) -> list[str]:
    """The names of the files that are no input, and that a user might take for one."""
    known = SLIDE_SUFFIXES + FEATURE_SUFFIXES + _COMPANIONS
    others = [folder / n for folder, names in folders for n in names if not _ends(n, known)]
    return sorted(path.name for path in others if not is_dicom(path))


def _search(
    root: Path, skip: Sequence[Path], visited: set[Path], notices: Notices
) -> Iterator[tuple[Path, list[str]]]:
    """Yield each folder once, with its file names, but no hidden entry or slide's data folder."""

    def report(error: OSError) -> None:
        notices.note(
            "unsearched_folder",
            f"The folder {error.filename} cannot be searched ({error.strerror}).",
        )

    skipped = {path.resolve() for path in skip}
    for place, subfolders, files in os.walk(root, onerror=report, followlinks=True):
        folder = Path(place)
        is_ours = folder.resolve() in skipped or _is_output(folder, files)
        if folder.resolve() in visited or (folder != root and is_ours):
            subfolders.clear()
            continue
        visited.add(folder.resolve())
        stores = [name for name in subfolders if _ends(name, ZARR_SUFFIXES)]
        data_folders = [data_folder_of(Path(file)) for file in files]
        searched = set(subfolders) - set(stores) - {path.name for path in data_folders if path}
        subfolders[:] = sorted(name for name in searched if not name.startswith((".", "@")))
        yield folder, [file for file in files + stores if not file.startswith(".")]


def _is_output(folder: Path, files: list[str]) -> bool:
    is_run = "run.json" in files or "explore.json" in files
    return is_run and any((folder / "slides").glob("*/thumbnail.jpg"))


def _ends(name: str, suffixes: tuple[str, ...]) -> bool:
    return name.lower().endswith(suffixes)


def _any_ends(names: list[str], suffixes: tuple[str, ...]) -> bool:
    return any(_ends(name, suffixes) for name in names)
