"""A slide's map as GeoJSON for QuPath: each factor as merged regions, or each tile."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import ImageColor
from shapely.geometry.base import BaseGeometry

from pgcidl._atomic import write_text
from pgcidl.outlines.shapes import traced
from pgcidl.reporting.style import factor_colours, factor_legends
from pgcidl.results.slide import SlideResult
from pgcidl.runs.layout import REGIONS_FILE
from pgcidl.targets.base import Target

Feature = dict[str, Any]


def write_factor_regions(folder: Path, slide: SlideResult, target: Target) -> None:
    """Write `factors.geojson`. QuPath counts from the corner of the scanned area, not (0, 0)."""
    if slide.factors and not slide.in_microns:
        write_features(folder / REGIONS_FILE, factor_features(slide, target, slide.bounds_origin))


def write_features(path: Path, features: list[Feature]) -> None:
    write_text(path, json.dumps({"type": "FeatureCollection", "features": features}))


def factor_features(slide: SlideResult, target: Target, origin: tuple[int, int]) -> list[Feature]:
    classes = _classes(target)
    features = []
    doubt = " (unsure)" if slide.answer.is_unsure else ""
    for index, factor in enumerate((slide.factors or {}).values()):
        region = _region(slide, index, origin)
        if region.is_empty:
            continue
        measurements = {
            "Tiles": None if slide.fine else factor.tiles,
            "Area mm^2": factor.area_mm2,
            "Effect": factor.effect,
            "Weight": factor.weight,
        }
        for label, chance in getattr(factor.without, "probabilities", {}).items():
            measurements[f"P({label}) without it"] = chance
        if target.is_number and factor.without:
            measurements[f"{target.number_name.title()} without it"] = factor.without.values[0]
        features.append(
            _feature(
                region.__geo_interface__,
                objectType="annotation",
                name=f"pgcidl: {classes[index]['name']}{doubt}",
                isLocked=True,
                classification=classes[index],
                measurements={key: v for key, v in measurements.items() if v is not None},
            )
        )
    return features


def _region(slide: SlideResult, factor: int, origin: tuple[int, int]) -> BaseGeometry:
    if slide.fine and slide.fine_px:
        area = traced(slide.fine.factors == factor + 1, (slide.fine_px, slide.fine_px))
        return shapely.transform(area, lambda points: (points - origin).round(2))
    corners = slide.coords[slide.tile_factors == factor]
    if not len(corners):
        return shapely.Polygon()
    geometry = slide.map_geometry
    area = _merged(corners, geometry.side_px)
    if geometry.has_partial_tiles:
        area = area.intersection(shapely.box(0, 0, geometry.width_px, geometry.height_px))
    return shapely.transform(area, lambda points: points - origin)


def tile_features(slide: SlideResult, target: Target, origin: tuple[int, int]) -> list[Feature]:
    classes = _classes(target)
    side = slide.map_geometry.side_px
    factors = slide.tile_factors
    features = []
    columns = {f"pgcidl {name}": values for name, values in slide.measures.items()}
    for row, (x, y) in enumerate((slide.coords - origin).tolist()):
        ring = [[x, y], [x + side, y], [x + side, y + side], [x, y + side], [x, y]]
        factor = {} if factors is None else {"classification": classes[factors[row]]}
        features.append(
            _feature(
                {"type": "Polygon", "coordinates": [ring]},
                objectType="tile",
                measurements={name: values[row] for name, values in columns.items()},
                **factor,
            )
        )
    return features


def _classes(target: Target) -> list[dict[str, Any]]:
    return [
        {"name": name.replace("Tumour", "Tumor"), "color": ImageColor.getrgb(colour)}  # QuPath's
        for name, colour in zip(factor_legends(target), factor_colours(target), strict=True)
    ]


def _feature(geometry: dict[str, Any], **properties: Any) -> Feature:
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def _merged(corners: NDArray[np.int64], side: int) -> BaseGeometry:
    """Unite tiles into one region. Joining each row's runs first leaves far fewer shapes."""
    x, y = corners[np.lexsort(corners.T)].T
    starts = np.flatnonzero(np.r_[True, (np.diff(y) != 0) | (np.diff(x) > side)])
    ends = np.r_[starts[1:], len(x)] - 1
    runs = shapely.box(x[starts], y[starts], x[ends] + side, y[starts] + side)
    return shapely.multipolygons(runs).buffer(0)  # one pass, where `union_all` joins pair by pair
