"""Reading QuPath's GeoJSON: a collection, a list, one feature or a bare geometry."""

import json
from collections.abc import Iterator
from typing import Any

from shapely.affinity import translate
from shapely.geometry.base import BaseGeometry

from pgcidl.outlines.shapes import UNCLASSIFIED, Shape, joined, polygon

_WITHOUT_AREA = ("Point", "MultiPoint", "LineString", "MultiLineString")


def read_geojson(content: bytes, bounds_origin: tuple[int, int]) -> list[Shape]:
    """Parse shapes, and shift them by `bounds_origin`, from which QuPath counts pixels."""
    return [
        Shape(_class_name(feature), translate(_area(feature["geometry"]), *bounds_origin))
        for feature in _features(json.loads(content))
    ]


def _features(content: Any) -> Iterator[dict[str, Any]]:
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


def _area(geometry: dict[str, Any]) -> BaseGeometry:
    kind = geometry["type"]
    if kind == "GeometryCollection":
        return joined(map(_area, geometry["geometries"]))
    if kind in _WITHOUT_AREA:
        return polygon([])
    if kind not in ("Polygon", "MultiPolygon"):
        raise ValueError(f"{kind!r} is not a GeoJSON geometry")
    parts = [geometry["coordinates"]] if kind == "Polygon" else geometry["coordinates"]
    return joined(joined(map(polygon, rings[:1]), map(polygon, rings[1:])) for rings in parts)
