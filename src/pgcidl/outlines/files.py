"""Finding each slide's outline file, and reading it."""

import re
from collections.abc import Container, Iterable
from pathlib import Path

from shapely.errors import GEOSException

from pgcidl._errors import PgcidlError
from pgcidl._names import some_of, spelling_key, without_suffix
from pgcidl.outlines.geojson import read_geojson
from pgcidl.outlines.ndpa import read_ndpa
from pgcidl.outlines.shapes import Shape
from pgcidl.outlines.xml_formats import read_xml

MAX_BYTES = 200_000_000
MAX_VERTICES = 2_000_000
SUFFIXES = (".geojson", ".json", ".xml", ".ndpa", ".annotations")
_PARSING_ERRORS = ValueError, SyntaxError, RecursionError, OverflowError, GEOSException
_LAYOUT_ERRORS = LookupError, TypeError, AttributeError  # from walking a tree of another shape


def find_by_slide(
    folder: Path,
    slide_ids: Iterable[str],
    suffixes: tuple[str, ...],
    option: str,
    noun: str,
    other_than: Container[Path] = (),
) -> dict[str, Path]:
    """Find each slide's file, named as the slide with or without its extension or `_mask`."""
    if not folder.is_dir():
        raise PgcidlError(f"{folder} is not a folder. Give {option} a folder of {noun}s.")
    wanted = {spelling_key(slide_id): slide_id for slide_id in slide_ids}
    found: dict[str, Path] = {}
    for path in sorted(folder.rglob("[!.]*")):
        name = spelling_key(without_suffix(path.stem))
        slide_id = wanted.get(name) or wanted.get(re.sub("[_.-](mask|outline)$", "", name))
        if slide_id is None or path.suffix.lower() not in suffixes or path.resolve() in other_than:
            continue
        if (other := found.setdefault(slide_id, path)) != path:
            raise PgcidlError(f"{other} and {path} both {noun} {slide_id}. Keep one of them.")
    if not found:
        raise PgcidlError(
            f"{folder} has no {noun} of any of the slides ({some_of(wanted.values(), 3)}). Name "
            f"each file after its slide, with one of {', '.join(suffixes)}."
        )
    return found


def read_shapes(
    path: Path, bounds_origin: tuple[int, int] = (0, 0), slide: Path = Path()
) -> list[Shape]:
    """Read an outline file of any kind as shapes in its `slide`'s level-0 pixels."""
    if path.stat().st_size > MAX_BYTES:
        raise PgcidlError(
            f"{path.name} is over the limit of {MAX_BYTES // 10**6} MB for an outline file. "
            "Export the annotations without the cells."
        )
    is_xml, content = path.suffix.lower() in (".xml", ".ndpa", ".annotations"), path.read_bytes()
    if content.count(b"<" if is_xml else b"[") > MAX_VERTICES:  # each vertex has one
        raise PgcidlError(
            f"{path.name} is over the limit of {MAX_VERTICES:,} vertices. Export the annotations "
            "without the cells, or simplify them."
        )
    try:
        if path.suffix.lower() == ".ndpa":
            return read_ndpa(content, path.name, [slide, path.with_suffix("")])
        return read_xml(content) if is_xml else read_geojson(content, bounds_origin)
    except (*_PARSING_ERRORS, *_LAYOUT_ERRORS) as error:
        raise PgcidlError(
            f"{path.name} is damaged, or is not from QuPath, ASAP, ImageScope, HALO or NDP.view "
            f"({type(error).__name__}: {error}). Export it again."
        ) from error
