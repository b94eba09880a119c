"""`factors.geojson`: each factor's tiles as merged regions, for QuPath."""

import json
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import ImageColor
from shapely.geometry.base import BaseGeometry

from pgcidl._atomic import write_text
from pgcidl.reporting.layout import REGIONS_FILE
from pgcidl.reporting.slide_map import SlideMap
from pgcidl.reporting.style import FACTOR_COLOURS

_CLASSES = ("Tumor", "Microenvironment", "Other tissue")  # the first is one of QuPath's own


def write_factor_regions(folder: Path, tiles: SlideMap) -> None:
    """QuPath counts from the corner of a slide's scanned bounds, not from (0, 0)."""
    if tiles.factors is None or tiles.geometry.in_microns:
        return
    corners = tiles.coords - tiles.slide.bounds_origin
    features = [
        {
            "type": "Feature",
            "geometry": _merged(corners[chosen], tiles.geometry.side_px).__geo_interface__,
            "properties": {
                "objectType": "annotation",
                "classification": {"name": name, "color": ImageColor.getrgb(FACTOR_COLOURS[index])},
                "measurements": {"Tiles": int(chosen.sum())},
            },
        }
        for index, name in enumerate(_CLASSES)
        if (chosen := tiles.factors == index).any()
    ]
    write_text(
        folder / REGIONS_FILE, json.dumps({"type": "FeatureCollection", "features": features})
    )


def _merged(corners: NDArray[np.int64], side: int) -> BaseGeometry:
    """Runs along a row are joined first, which leaves far fewer shapes to unite."""
    x, y = corners[np.lexsort(corners.T)].T
    starts = np.flatnonzero(np.r_[True, (np.diff(y) != 0) | (np.diff(x) > side)])
    ends = np.r_[starts[1:], len(x)] - 1
    return shapely.union_all(shapely.box(x[starts], y[starts], x[ends] + side, y[starts] + side))
