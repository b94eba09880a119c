"""DICOM slides: grouping files into series, and reading those that OpenSlide refuses."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pgcidl._names import DICOM_SUFFIX, without_suffix
from pgcidl.slides.formats.arrays import ArrayPyramid
from pgcidl.slides.pyramid import Point, Size, not_brightfield

_UID = re.compile(r"[\d.]{20,}")
_SERIES_TAG = 0x0020000E


def is_dicom(path: Path) -> bool:
    """By its name or, if that is of no kind that we know, by its first bytes."""
    if path.suffix.lower() == DICOM_SUFFIX:
        return not path.is_dir()
    if without_suffix(path.name) != path.name or path.name == "DICOMDIR" or not path.is_file():
        return False
    with suppress(OSError), path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"
    return False


def series_files(path: Path) -> list[Path]:
    """List the files of one DICOM slide, given one of them or their folder."""
    if path.is_dir():
        return _dicom_files(path)
    series = _series_of(path)
    return [file for file in _dicom_files(path.parent) if _series_of(file) == series] or [path]


def one_path_per_slide(paths: Sequence[Path]) -> list[Path]:
    """Reduce each DICOM series to one path: a folder that it has to itself, or its first file."""
    series = defaultdict(list)
    for path in filter(is_dicom, paths):
        series[path.parent, _series_of(path)].append(path)
    others = [path for path in paths if not is_dicom(path)]
    slides_in = Counter([path.parent for path in others] + [folder for folder, _ in series])
    for (folder, uid), files in series.items():
        present = _dicom_files(folder)
        alone = slides_in[folder] == 1 and set(map(_series_of, present)) == {uid}
        if not alone or (len(present) == 1 and not _UID.fullmatch(files[0].stem)):
            others.append(files[0])  # a lone file's name is a better slide id, unless it is a UID
        else:
            others.append(folder.resolve() if folder.name in ("", "..") else folder)
    return sorted(others)


def _dicom_files(folder: Path) -> list[Path]:
    return sorted(filter(is_dicom, folder.glob("[!.]*")))


def _series_of(path: Path) -> str:
    """A file's series UID. An unreadable file is its own series, so that it fails by its name."""
    try:
        return _series_uid(path, path.stat().st_ctime_ns)
    except OSError:
        return path.name


@functools.lru_cache(100_000)
def _series_uid(path: Path, changed: int) -> str:  # `changed` only keys the cache
    from pydicom.filereader import read_partial

    with path.open("rb") as file:
        try:
            header = read_partial(file, stop_when=lambda tag, *_: tag > _SERIES_TAG)
            return str(header.SeriesInstanceUID)
        except Exception:  # pydicom has no one error for a damaged file
            return path.name


class DicomPyramid(ArrayPyramid):
    """A DICOM series, read through wsidicom."""

    format = "dicom"

    def __init__(self, name: str, files: list[Path]) -> None:
        from pydicom import dcmread
        from wsidicom import WsiDicom

        self._slide = slide = WsiDicom.open(files)
        levels = slide.pyramid.levels
        if levels[0].default_instance.image_data.samples_per_pixel != 3:
            slide.close()
            raise not_brightfield(name)

        def read(level: int, corner: Point, size: Size) -> Any:
            return slide.read_region(corner, levels[level].level, size).convert("RGB")

        super().__init__([level.size.to_tuple() for level in levels], read)
        self.factors = [2.0**level.level for level in levels]  # wsidicom counts halvings
        paths = dcmread(files[0], stop_before_pixels=True).get("OpticalPathSequence") or [{}]
        self.icc_profile = paths[0].get("ICCProfile")
        self.stated_mpp = float(slide.mpp.width), float(slide.mpp.height)

    def close(self) -> None:
        self._slide.close()
