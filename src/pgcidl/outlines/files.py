"""Finding each slide's outline file, and reading those of QuPath, ASAP and scanners' viewers."""

import ctypes
import io
import json
import re
from collections.abc import Container, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
import shapely
import tifffile
from defusedxml import ElementTree
from shapely.affinity import translate
from shapely.errors import GEOSException
from shapely.geometry.base import BaseGeometry

from pgcidl._errors import PgcidlError
from pgcidl._names import safe_name, some_of, spelling_key, without_suffix
from pgcidl.outlines.shapes import (
    UNCLASSIFIED,
    Shape,
    TangledOutlineError,
    ellipse,
    joined,
    polygon,
)

MAX_BYTES = 200_000_000
MAX_VERTICES = 2_000_000
MAX_NESTING = 32
_TOO_DEEP = f"it is nested deeper than the limit of {MAX_NESTING} levels"
_XML_SUFFIXES = (".xml", ".ndpa", ".annotations")
SUFFIXES = (".geojson", ".json", *_XML_SUFFIXES)
_PARSING_ERRORS = ValueError, SyntaxError, OverflowError, GEOSException
_LAYOUT_ERRORS = LookupError, TypeError, AttributeError  # from walking a tree of another shape
_IMAGESCOPE_KINDS = {"0": "Polygon", "1": "Rectangle", "2": "Ellipse"}  # HALO has the words
_NUMBER = re.compile(r"[-+.,\d]*(e[-+]?\d+)?", re.IGNORECASE)  # or nothing
_NDPI_CENTRE_TAGS = 65422, 65423  # where the scan's centre lies on the glass
_PLAIN_TIFF_BYTES = 2**32  # a larger NDPI needs the high halves of its offsets, which TIFF lacks
_NANOMETRES_A_CM = 1e7


def find_by_slide(
    folder: Path,
    slide_ids: Iterable[str],
    suffixes: tuple[str, ...],
    option: str,
    noun: str,
    other_than: Container[Path] = (),
    with_regions: bool = True,
) -> dict[str, Path]:
    """Find each slide's file, named as the slide with or without its extension or `_mask`.

    `with_regions`, an id such as `slide/core` that has no file of its own gets that of `slide`.
    """
    if not folder.is_dir():
        raise PgcidlError(f"{folder} is not a folder. Give {option} a folder of {noun}s.")
    slide_ids = list(slide_ids)
    wholes = {name: name.partition("/")[0] if with_regions else name for name in slide_ids}
    wanted = {spelling_key(whole): whole for whole in wholes.values()}
    for name in slide_ids:
        wanted |= dict.fromkeys(map(spelling_key, (name, safe_name(name))), name)
    found: dict[str, Path] = {}
    for path in sorted(folder.rglob("[!.]*")):
        name = spelling_key(without_suffix(path.stem))
        slide_id = wanted.get(name) or wanted.get(re.sub("[_.-](mask|outline)$", "", name))
        if slide_id is None or path.suffix.lower() not in suffixes or path.resolve() in other_than:
            continue
        if other := found.get(slide_id):
            raise PgcidlError(f"{other} and {path} both {noun} {slide_id}. Keep one of them.")
        found[slide_id] = path
    if not found:
        names = some_of(dict.fromkeys(wholes.values()), 3)
        raise PgcidlError(
            f"{folder} has no {noun} of any of the slides ({names}). Name "
            f"each file after its slide, with one of {', '.join(suffixes)}."
        )
    of_wholes = {name: found[whole] for name, whole in wholes.items() if whole in found}
    return of_wholes | {name: path for name, path in found.items() if name in wholes}


def read_shapes(
    path: Path, bounds_origin: tuple[int, int] = (0, 0), slide: Path = Path()
) -> list[Shape]:
    """Read an outline file of any kind as shapes in its `slide`'s level-0 pixels."""
    if path.stat().st_size > MAX_BYTES:
        raise PgcidlError(
            f"{path.name} is over the limit of {MAX_BYTES // 10**6} MB for an outline file. "
            "Export the annotations without the cells."
        )
    is_xml = path.suffix.lower() in _XML_SUFFIXES
    content = path.read_bytes()
    if content.count(b"<" if is_xml else b"[") > MAX_VERTICES:  # each vertex has one
        raise PgcidlError(
            f"{path.name} is over the limit of {MAX_VERTICES:,} vertices. Export the annotations "
            "without the cells, or simplify them."
        )
    try:
        if path.suffix.lower() == ".ndpa":
            return _read_ndpa(content, path, slide)
        return _read_xml(content) if is_xml else _read_geojson(content, bounds_origin)
    except TangledOutlineError as error:
        raise PgcidlError(f"{path.name}: {error}") from error
    except (*_PARSING_ERRORS, *_LAYOUT_ERRORS) as error:
        raise PgcidlError(
            f"{path.name} is damaged, or is not from QuPath, ASAP, ImageScope, HALO or NDP.view "
            f"({type(error).__name__}: {error}). Export it again."
        ) from error


def _parse_json(content: bytes) -> Any:
    try:
        root = json.loads(content)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    level = [root] if isinstance(root, list | dict) else []
    for _ in range(MAX_NESTING):
        children = chain.from_iterable(n.values() if isinstance(n, dict) else n for n in level)
        level = [child for child in children if isinstance(child, (list, dict))]
    if level:
        raise ValueError(_TOO_DEEP)
    return root


def _parse_xml(content: bytes) -> Element:
    depth = 0
    events = ElementTree.iterparse(io.BytesIO(content), ("start", "end"))
    for event, _ in events:
        depth += 1 if event == "start" else -1
        if depth > MAX_NESTING:
            raise ValueError(_TOO_DEEP)
    root: Element = events.root
    return root


def _read_geojson(content: bytes, bounds_origin: tuple[int, int]) -> list[Shape]:
    """Read QuPath's GeoJSON, which counts pixels from `bounds_origin`."""
    shapes = []
    for feature in _features(_parse_json(content)):
        properties = feature.get("properties") or {}
        area = translate(_geojson_area(feature["geometry"]), *bounds_origin)
        name = "" if properties.get("name") is None else str(properties["name"])
        # Every release writes isMissing for each core, while the type's key and word have changed.
        is_core = "isMissing" in properties or properties.get("objectType") == "tmaCore"
        is_missing = properties.get("isMissing") is True
        shapes.append(Shape(_class_name(feature), area, name, is_core, is_missing))
    return shapes


def _features(content: Any) -> Iterator[dict[str, Any]]:
    """The features in a collection, a list, one feature or a bare geometry."""
    if isinstance(content, list):
        for part in content:
            yield from _features(part)
    elif content["type"] == "FeatureCollection":
        yield from _features(content["features"])
    elif content["type"] != "Feature":
        yield {"geometry": content}
    elif content.get("geometry"):  # QuPath's root object has none
        yield content


def _class_name(feature: dict[str, Any]) -> str:
    properties = feature.get("properties") or {}
    name = properties.get("classification")
    if isinstance(name, dict):
        name = name.get("name") or ": ".join(name.get("names", ()))
    return str(name or properties.get("name") or UNCLASSIFIED)


def _geojson_area(geometry: dict[str, Any]) -> BaseGeometry:
    kind = geometry["type"]
    if kind == "GeometryCollection":
        return joined(map(_geojson_area, geometry["geometries"]))
    if kind in ("Point", "MultiPoint", "LineString", "MultiLineString"):
        return polygon([])
    if kind not in ("Polygon", "MultiPolygon"):
        raise ValueError(f"{kind!r} is not a GeoJSON geometry")
    parts = [geometry["coordinates"]] if kind == "Polygon" else geometry["coordinates"]
    areas = [joined(map(polygon, rings[:1]), without=map(polygon, rings[1:])) for rings in parts]
    return joined(areas)


def _read_xml(content: bytes) -> list[Shape]:
    root = _parse_xml(content)
    if root.tag == "ASAP_Annotations":
        return [_asap_shape(annotation) for annotation in root.iter("Annotation")]
    if root.tag == "Annotations":
        return [shape for layer in root.iter("Annotation") for shape in _imagescope_shapes(layer)]
    raise ValueError(f"its root element is {root.tag}")


def _asap_shape(annotation: Element) -> Shape:
    group = annotation.get("PartOfGroup", "None")
    points = sorted(annotation.iter("Coordinate"), key=lambda point: int(point.attrib["Order"]))
    has_area = annotation.attrib["Type"] in ("Polygon", "Spline", "Rectangle")
    vertices = _vertices(points) if has_area else []
    class_name = UNCLASSIFIED if group in ("None", "") else group
    return Shape(class_name, polygon(vertices), annotation.get("Name", ""))


def _imagescope_shapes(layer: Element) -> Iterator[Shape]:
    """Read an ImageScope or HALO layer. Negative regions are holes in its others."""
    regions = list(layer.iter("Region"))
    holes = joined(_imagescope_area(r) for r in regions if r.get("NegativeROA") == "1")
    fallback = _attribute(layer) or f"layer {layer.get('Id', 1)}"
    for region in regions:
        if region.get("NegativeROA") != "1":
            name = layer.get("Name") or region.get("Text") or _attribute(region) or fallback
            title = region.get("Text") or layer.get("Name", "")
            yield Shape(name, _imagescope_area(region).difference(holes), title)


def _attribute(owner: Element) -> str:
    """The first word among a layer's or region's attributes: a value, or a name without one."""
    for attribute in owner.iterfind("Attributes/Attribute"):
        text = attribute.get("Value", "").strip() or attribute.get("Name", "").strip()
        # Measurements are numbers, and every layer starts with an empty Description.
        if text != "Description" and not _NUMBER.fullmatch(text):
            return text
    return ""


def _imagescope_area(region: Element) -> BaseGeometry:
    stated = region.get("Type", "Polygon")
    kind = _IMAGESCOPE_KINDS.get(stated, stated)
    vertices = _vertices([*region.iter("Vertex"), *region.iter("V")])
    if kind == "Ellipse":  # given by the corners of its box
        low, high = np.min(vertices, axis=0), np.max(vertices, axis=0)
        return ellipse((low + high) / 2, (high - low) / 2)
    if kind == "Rectangle" and len(vertices) == 2:
        (left, top), (right, bottom) = vertices
        return polygon([(left, top), (right, top), (right, bottom), (left, bottom)])
    return polygon(vertices if kind in ("Polygon", "Rectangle") else [])


def _vertices(points: list[Element]) -> list[list[float]]:
    # Some locales write a decimal comma.
    return [[float(point.attrib[axis].replace(",", ".")) for axis in "XY"] for point in points]


def _read_ndpa(content: bytes, path: Path, slide: Path) -> list[Shape]:
    """Read Hamamatsu's NDPA, which is in nanometres from the centre of the glass."""
    candidates = slide, path.with_suffix("")
    scans = [file for file in candidates if file.suffix.lower() == ".ndpi" and file.is_file()]
    if not scans:
        raise PgcidlError(
            f"{path.name} cannot be placed without its NDPI slide. Put it beside that."
        )
    try:
        is_large = scans[0].stat().st_size > _PLAIN_TIFF_BYTES
        with tifffile.TiffFile(scans[0], is_ndpi=is_large) as tiff:
            page = tiff.pages.first
            # The centre is signed, whatever the tags' type and their high halves.
            centre = [ctypes.c_int32(page.tags[code].value).value for code in _NDPI_CENTRE_TAGS]
            scale = np.divide(page.resolution, _NANOMETRES_A_CM)
            middle = np.array([page.imagewidth, page.imagelength]) / 2
    except Exception as error:  # on a damaged file, the parser can fail in any way
        raise PgcidlError(
            f"{path.name} cannot be placed, because {scans[0].name} is damaged or does not state "
            f"where it lies on the glass ({error}). Copy the slide again."
        ) from error
    shapes = []
    for state in _parse_xml(content).iter("ndpviewstate"):
        name = state.findtext("title", "").strip()
        for drawn in state.iter("annotation"):
            area = shapely.transform(_ndpa_area(drawn), lambda xy: (xy - centre) * scale + middle)
            shapes.append(Shape(name or UNCLASSIFIED, area, name))
    return shapes


def _ndpa_area(drawn: Element) -> BaseGeometry:
    def point(element: Element) -> list[float]:
        return [float(element.findtext(axis, "")) for axis in "xy"]

    if drawn.get("type") == "circle":
        return ellipse(point(drawn), float(drawn.findtext("radius", "")))
    is_line = drawn.get("type") != "freehand" or drawn.findtext("closed") == "0"
    return polygon([] if is_line else [*map(point, drawn.iter("point"))])
