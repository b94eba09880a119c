"""What a comparison's figures share: a grid of panels, each model's look, and the files."""

import math
from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pgcidl._atomic import atomic_path

FIGURES_FOLDER = "figures"
_UNDATED: dict[str, Any] = {"png": {}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}
_DPI, _COLUMNS = 150, 5
_LINES, _MARKERS = ("-", "--", ":", "-."), "osD^vP"


def look(number: int, **changes: str) -> dict[str, Any]:
    """A model's line style. The first is black; others differ by colour, then line and marker."""
    if not number:
        return {"color": "black", "linestyle": "-", "marker": "*", "zorder": 3, **changes}
    round_, colour = divmod(number - 1, 10)
    return {
        "color": colormaps["tab10"](colour),
        "linestyle": _LINES[round_ % len(_LINES)],
        "marker": _MARKERS[round_ % len(_MARKERS)],
        **changes,
    }


def panel_grid(count: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    """A figure of panels of this size in inches, with room for a title and a legend."""
    rows = math.ceil(count / _COLUMNS)
    columns = math.ceil(count / rows)
    figure = Figure(figsize=(max(columns * width, 7), rows * height + 1), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, 1 + index) for index in range(count)]


def wrapped(label: str) -> str:
    """Wrap a long label, breaking before its options and its encoder."""
    return label if len(label) < 26 else label.replace(":", ":\n", 1).replace("@", "\n@")


def save_figure(figure: Figure, out: Path, name: str) -> Path:
    """Save as PNG, SVG and PDF, and return the PNG's path. Call it within `figure_style`."""
    for suffix, metadata in _UNDATED.items():
        with atomic_path(out / FIGURES_FOLDER / f"{name}.{suffix}") as partial:
            figure.savefig(partial, format=suffix, dpi=_DPI, metadata=metadata)
        figure.set_layout_engine("none")  # the first file has fixed it
    return out / FIGURES_FOLDER / f"{name}.png"
