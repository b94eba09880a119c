"""Reading the XML annotations of ASAP, Aperio ImageScope and HALO."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np
from defusedxml import ElementTree
from shapely.geometry.base import BaseGeometry

from pgcidl.outlines.shapes import UNCLASSIFIED, Shape, ellipse, joined, polygon

_ASAP_AREAS = ("Polygon", "Spline", "Rectangle")
_FREEHAND, _RECTANGLE, _ELLIPSE = "0", "1", "2"
_HALO_KINDS = {"Polygon": _FREEHAND, "Rectangle": _RECTANGLE, "Ellipse": _ELLIPSE}


def read_xml(content: bytes) -> list[Shape]:
    root = ElementTree.fromstring(content)
    if root.tag == "ASAP_Annotations":
        return [_asap_shape(annotation) for annotation in root.iter("Annotation")]
    if root.tag == "Annotations":
        return [shape for layer in root.iter("Annotation") for shape in _imagescope_shapes(layer)]
    raise ValueError(f"its root element is {root.tag}")


def _asap_shape(annotation: Element) -> Shape:
    group = annotation.get("PartOfGroup", "None")
    points = sorted(annotation.iter("Coordinate"), key=lambda point: int(point.attrib["Order"]))
    vertices = _vertices(points) if annotation.attrib["Type"] in _ASAP_AREAS else []
    return Shape(UNCLASSIFIED if group in ("None", "") else group, polygon(vertices))


def _imagescope_shapes(layer: Element) -> Iterator[Shape]:
    """Read an ImageScope or HALO layer. Its name is the class, and negative regions are holes."""
    regions = list(layer.iter("Region"))
    holes = joined(_imagescope_area(r) for r in regions if r.get("NegativeROA") == "1")
    for region in regions:
        if region.get("NegativeROA") != "1":
            name = layer.get("Name") or region.get("Text") or f"layer {layer.get('Id', 1)}"
            yield Shape(name, _imagescope_area(region).difference(holes))


def _imagescope_area(region: Element) -> BaseGeometry:
    kind = _HALO_KINDS.get(kind := region.get("Type", _FREEHAND), kind)
    vertices = _vertices([*region.iter("Vertex"), *region.iter("V")])
    if kind == _ELLIPSE:  # given by the corners of its box
        low, high = np.min(vertices, axis=0), np.max(vertices, axis=0)
        return ellipse((low + high) / 2, (high - low) / 2)
    if kind == _RECTANGLE and len(vertices) == 2:
        (left, top), (right, bottom) = vertices
        return polygon([(left, top), (right, top), (right, bottom), (left, bottom)])
    return polygon(vertices if kind in (_FREEHAND, _RECTANGLE) else [])


def _vertices(points: list[Element]) -> list[list[float]]:
    # Some locales write a decimal comma.
    return [[float(point.attrib[axis].replace(",", ".")) for axis in "XY"] for point in points]
