"""Reading Hamamatsu's NDPA annotations, which are in nanometres from the centre of the glass."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np
import shapely
import tifffile
from defusedxml import ElementTree
from shapely.geometry.base import BaseGeometry

from pgcidl._errors import PgcidlError
from pgcidl.outlines.shapes import UNCLASSIFIED, Shape, ellipse, polygon

_CENTRE_TAGS = 65422, 65423  # where the scan's centre lies on the glass
_NANOMETRES_A_CM = 1e7


def read_ndpa(content: bytes, name: str, slides: Sequence[Path]) -> list[Shape]:
    """`slides` are where its NDPI file may be, which says how the scan lies on the glass."""
    scan = next((p for p in slides if p.suffix.lower() == ".ndpi" and p.is_file()), None)
    if scan is None:
        raise PgcidlError(f"{name} cannot be placed without its NDPI slide. Put it beside that.")
    with tifffile.TiffFile(scan, is_ndpi=False) as tiff:
        page = tiff.pages.first
        centre = np.array([page.tags[code].value for code in _CENTRE_TAGS], np.int64).astype(
            np.int32
        )
        scale = np.divide(page.resolution, _NANOMETRES_A_CM)
        middle = np.array([page.imagewidth, page.imagelength]) / 2
    return [
        Shape(
            (state.findtext("title") or "").strip() or UNCLASSIFIED,
            shapely.transform(_area(drawn), lambda points: (points - centre) * scale + middle),
        )
        for state in ElementTree.fromstring(content).iter("ndpviewstate")
        for drawn in state.iter("annotation")
    ]


def _area(drawn: Element) -> BaseGeometry:
    def point(element: Element) -> list[float]:
        return [float(element.findtext(axis, "")) for axis in "xy"]

    if drawn.get("type") == "circle":
        return ellipse(point(drawn), float(drawn.findtext("radius", "")))
    is_line = drawn.get("type") != "freehand" or drawn.findtext("closed") == "0"
    return polygon([] if is_line else [*map(point, drawn.iter("point"))])
