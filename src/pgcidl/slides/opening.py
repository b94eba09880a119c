"""Opening a slide file with the reader for its format, and listing a slide's files."""

import logging
from contextlib import suppress
from pathlib import Path

import openslide

from pgcidl._errors import SlideError
from pgcidl._images import CONVERT
from pgcidl._names import (
    IMAGE_SUFFIXES,
    TIFF_SUFFIXES,
    TILE_SUFFIXES,
    UNSUPPORTED_SUFFIXES,
    ZARR_SUFFIXES,
    data_folder_of,
)
from pgcidl.slides.formats import dicom
from pgcidl.slides.formats.arrays import open_ome_zarr, open_with_slideio
from pgcidl.slides.formats.czi import open_czi
from pgcidl.slides.formats.plain import PlainPyramid
from pgcidl.slides.formats.tiff import misleads_openslide, open_tiff
from pgcidl.slides.formats.vendor import VendorPyramid
from pgcidl.slides.pyramid import Pyramid

# Silence their logs, which repeat the errors that they raise or report harmless faults.
for _library in ("tifffile", "wsidicom"):
    logging.getLogger(_library).addHandler(logging.NullHandler())


def open_pyramid(path: Path) -> Pyramid:
    """Open a slide, or raise a `SlideError` that says why it cannot be read."""
    name = path.name
    if name.lower().endswith(UNSUPPORTED_SUFFIXES):
        raise SlideError(
            "unsupported", f"{name}: pgcidl does not read {path.suffix} slides; {CONVERT}."
        )
    folder = data_folder_of(path)
    if folder and not folder.is_dir():
        raise SlideError(
            "unreadable", f"{name} needs its data folder, {folder.name}. Put the folder beside it."
        )
    try:
        if not path.is_dir():  # OpenSlide reports a missing or forbidden file as an unknown format
            path.open("rb").close()
    except OSError as error:
        raise SlideError(
            "unreadable",
            f"{name} cannot be opened ({error.strerror}). Check its path and permissions.",
        ) from error
    try:
        return _open_by_format(path)
    except (SlideError, MemoryError):
        raise
    except Exception as error:  # on a damaged file, the parsers can fail in any way
        raise SlideError(
            "unreadable",
            f"{name} is cut off, damaged, or not a slide ({error}). Copy it again, or {CONVERT}.",
        ) from error


def _open_by_format(path: Path) -> Pyramid:
    """Prefer OpenSlide, and fall back to the format's own reader where it refuses or misreads."""
    name = path.name.lower()
    if name.endswith(ZARR_SUFFIXES):
        return open_ome_zarr(path)
    if name.endswith(".czi"):
        return open_czi(path)
    if name.endswith(".vsi"):
        return open_with_slideio(path)
    if path.is_dir() or dicom.is_dicom(path):
        files = dicom.series_files(path)
        with suppress(openslide.OpenSlideError):
            return VendorPyramid(files[0])
        return dicom.DicomPyramid(path.name, files)
    if name.endswith(IMAGE_SUFFIXES):
        return PlainPyramid(path)
    if not name.endswith(TIFF_SUFFIXES):
        return VendorPyramid(path)
    if openslide.OpenSlide.detect_format(path) != "generic-tiff" or not misleads_openslide(path):
        with suppress(openslide.OpenSlideError):
            return VendorPyramid(path)
    return open_tiff(path)


def files_of(path: Path) -> list[Path]:
    """List all the files that make up a slide, or the images of a tile folder."""
    suffix = path.suffix.lower()
    if suffix in ZARR_SUFFIXES:
        return sorted(file for file in path.rglob("*") if file.is_file())
    if path.is_dir():
        files = sorted(path.glob("[!.]*"))
        return [f for f in files if dicom.is_dicom(f) or f.name.lower().endswith(TILE_SUFFIXES)]
    if folder := data_folder_of(path):
        return [path, *sorted(f for f in folder.rglob("[!.]*") if f.is_file())]
    if suffix in (".vms", ".vmu"):  # a text file that names the others
        named = {line.partition(b"=")[2].strip() for line in path.read_bytes().splitlines()}
        return [path, *sorted(f for f in path.parent.iterdir() if bytes(Path(f.name)) in named)]
    return dicom.series_files(path) if dicom.is_dicom(path) else [path]
