"""Finding each slide's outline file, and reading it."""

from collections.abc import Iterable
from pathlib import Path

from pgcidl._errors import PgcidlError
from pgcidl._names import some_of, spelling_key, without_suffix
from pgcidl.outlines.geojson import read_geojson
from pgcidl.outlines.shapes import Shape
from pgcidl.outlines.xml_formats import read_xml

MAX_BYTES = 200_000_000
_SUFFIXES = (".geojson", ".json", ".xml")


def find_outlines(folder: Path, slide_ids: Iterable[str]) -> dict[str, Path]:
    """A file is named after its slide, with or without the slide's own extension."""
    if not folder.is_dir():
        raise PgcidlError(f"{folder} is not a folder. Give --annotations a folder of outlines.")
    wanted = {spelling_key(slide_id): slide_id for slide_id in slide_ids}
    found: dict[str, Path] = {}
    for path in sorted(folder.rglob("[!.]*")):
        slide_id = wanted.get(spelling_key(without_suffix(path.stem)))
        if slide_id is None or path.suffix.lower() not in _SUFFIXES:
            continue
        if (other := found.setdefault(slide_id, path)) != path:
            raise PgcidlError(f"{other} and {path} both outline {slide_id}. Keep one of them.")
    if not found:
        raise PgcidlError(
            f"{folder} has no outline of a predicted slide ({some_of(wanted.values(), 3)}). "
            "Name each file <slide_id>.geojson or <slide_id>.xml."
        )
    return found


def read_shapes(path: Path, bounds_origin: tuple[int, int] = (0, 0)) -> list[Shape]:
    if path.stat().st_size > MAX_BYTES:
        raise PgcidlError(
            f"{path.name} is over the limit of {MAX_BYTES // 10**6} MB for an outline file. "
            "Export the annotations without the cells."
        )
    try:
        is_xml = path.suffix.lower() == ".xml"
        return read_xml(path) if is_xml else read_geojson(path, bounds_origin)
    # The ways in which parsing, or walking a tree of another shape, can fail.
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        SyntaxError,
        RecursionError,
    ) as error:
        raise PgcidlError(
            f"{path.name} is damaged, or is not QuPath GeoJSON, ASAP XML or ImageScope XML "
            f"({type(error).__name__}: {error}). Export it again."
        ) from error
