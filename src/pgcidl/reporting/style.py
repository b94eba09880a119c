"""Colours, names, the scale bar and Matplotlib's settings, shared by all figures."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from pgcidl._units import Geometry
from pgcidl.targets.base import Target

# Red, blue and green as in the paper, and far apart in lightness for colour-blind readers.
FACTOR_COLOURS = ("#b2182b", "#4393c3", "#b8e186")
_NEUTRAL_COLOUR = "#e0e0e0"
MAP_OPACITY = 0.7
OUTLINE_COLOUR, OUTLINE_LEGEND = "#ffe600", "Given outline"


def factor_legends(target: Target) -> tuple[str, str, str]:
    """The factors' names for readers, who would take "background" for glass.

    Without normal slides or outlines, a model marks only what tells the classes apart.
    """
    if target.is_number:
        name = target.output_name(target.outputs[0])
        return f"Raises the {name}", f"Lowers the {name}", "Neutral"
    if target.shows_tumour:
        return "Tumour", "Microenvironment", "Other tissue"
    return "Class marker", "Weaker marker", "Other tissue"


def factor_colours(target: Target) -> tuple[str, str, str]:
    return (*FACTOR_COLOURS[:2], _NEUTRAL_COLOUR) if target.is_number else FACTOR_COLOURS


def area_text(area_mm2: float) -> str:
    digits = 3 if area_mm2 < 1 else 1
    return f"{area_mm2:.{digits}f} mm²"


@contextmanager
def figure_style() -> Iterator[None]:
    settings: dict[Any, Any] = {
        "text.parse_math": False,  # a label with two dollar signs is still text
        "svg.fonttype": "none",  # the browser has fonts for more scripts than Matplotlib
        "svg.hashsalt": "pgcidl",  # the same figure gives the same file
        "pdf.fonttype": 42,  # journals refuse the default, Type 3
        "font.family": "sans-serif",
        "font.size": 10,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
    }
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def scale_bar(geometry: Geometry) -> tuple[float, str] | None:
    """The bar's share of the slide's width, and its text. None if the scale is unknown.

    It is the longest of 1, 2 or 5 times a power of ten that fits a third of the width.
    """
    if geometry.mpp is None:
        return None
    width_um = geometry.width_px * geometry.mpp
    power = 10.0 ** math.floor(math.log10(room_um := width_um / 3))
    length_um = max((step * power for step in (2, 5) if step * power <= room_um), default=power)
    text = f"{length_um / 1000:g} mm" if length_um >= 1000 else f"{length_um:g} µm"
    return length_um / width_um, text


def outline_rings(outline: BaseGeometry) -> list[NDArray[np.float64]]:
    """The corners (n, 2) of each closed line of an outline."""
    return [np.asarray(ring.coords) for ring in shapely.get_rings(shapely.get_parts(outline))]
