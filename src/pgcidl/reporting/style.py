"""What all pages and figures share: templates, colours, names, and Matplotlib's settings."""

import base64
import hashlib
import io
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from importlib.resources import files
from typing import Any

import jinja2
import matplotlib
import numpy as np
import shapely
from markupsafe import Markup, escape
from numpy.typing import NDArray
from PIL import Image
from shapely.geometry.base import BaseGeometry

from pgcidl._names import counted, listed
from pgcidl._units import Geometry
from pgcidl.reporting.story import FEWEST_FOR_INTERVAL, has_interval, interval_text
from pgcidl.targets.base import Target

# Red, blue and green as in the paper, and far apart in lightness for colour-blind readers.
FACTOR_COLOURS = ("#b2182b", "#4393c3", "#b8e186")
_NEUTRAL_COLOUR = "#e0e0e0"
TYPE_COLOURS = (
    *("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b"),
    *("#f7b6d2", "#303030", "#dbdb3d", "#17becf", "#aec7e8", "#98df8a"),
)
MAP_OPACITY = 0.7
OUTLINE_COLOUR = "#ffe600"
OUTLINE_LEGEND = "Given outline"
# What a message asks the reader to type. Other backticks may be part of a user's own names.
_TYPED = re.compile(
    r"`((?:pgcidl|inspect|hf|ray) [^`]+|encoder|coords)`|"
    r"(?<= )(--split-by site|--[a-z][a-z-]+)(?=[ .,:;]|$)"
)
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("pgcidl.reporting", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def factor_legends(target: Target) -> tuple[str, str, str]:
    """The factors' names for readers, who would take "background" for glass.

    Without normal slides or outlines, a model marks only what tells the classes apart.
    """
    if target.is_number:
        return f"Raises the {target.number_name}", f"Lowers the {target.number_name}", "Neutral"
    if target.shows_tumour:
        return "Tumour", "Microenvironment", "Other tissue"
    return "Class marker", "Weaker marker", "Other tissue"


def factor_colours(target: Target) -> tuple[str, str, str]:
    return (*FACTOR_COLOURS[:2], _NEUTRAL_COLOUR) if target.is_number else FACTOR_COLOURS


def area_text(area_mm2: float) -> str:
    digits = 3 if area_mm2 < 1 else 1
    return f"{area_mm2:.{digits}f} mm²"


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def _signed_percent(share: float) -> str:
    return f"{round(100 * share)}%".replace("-", "−")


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
    room_um = width_um / 3
    power = 10.0 ** math.floor(math.log10(room_um))
    length_um = max((step * power for step in (2, 5) if step * power <= room_um), default=power)
    text = f"{length_um / 1000:g} mm" if length_um >= 1000 else f"{length_um:g} µm"
    return length_um / width_um, text


def outline_rings(outline: BaseGeometry) -> list[NDArray[np.float64]]:
    """The corners (n, 2) of each closed line of an outline."""
    return [np.asarray(ring.coords) for ring in shapely.get_rings(shapely.get_parts(outline))]


def _prose(message: object) -> Markup:
    """A message as HTML, with its commands and flags as code."""
    return Markup(_TYPED.sub(r"<code>\1\2</code>", str(escape(message))))


def _script(name: str) -> Markup:
    return Markup(files("pgcidl.reporting").joinpath(name).read_text(encoding="utf-8"))


def _script_hash(name: str) -> str:
    """The digest by which a page's security policy lets this script run, and no other."""
    return base64.b64encode(hashlib.sha256(_script(name).encode()).digest()).decode()


_TEMPLATES.filters["prose"] = _prose
_TEMPLATES.filters["signed_percent"] = _signed_percent
_TEMPLATES.globals.update(
    count=counted,
    listed=listed,
    percent=percent,
    fewest_for_interval=FEWEST_FOR_INTERVAL,
    has_interval=has_interval,
    interval_text=interval_text,
    script=_script,
    script_hash=_script_hash,
)


def rendered(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(today=date.today(), **values)


def data_url(image_type: str, content: bytes) -> str:
    return f"data:image/{image_type};base64,{base64.b64encode(content).decode()}"


def jpeg_url(image: Image.Image) -> str:
    image.save(jpeg := io.BytesIO(), "JPEG", quality=80)
    return data_url("jpeg", jpeg.getvalue())


def markdown_text(words: object) -> str:
    """A user's text on one line, with all that Markdown would interpret escaped."""
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", " ".join(str(words).split()))
