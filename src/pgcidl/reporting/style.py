"""Colours, names and Matplotlib settings shared by all figures."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib

# Red, blue and green as in the paper, and far apart in lightness for colour-blind readers.
FACTOR_COLOURS = ("#b2182b", "#4393c3", "#b8e186")
# Pathologists would read "background" as glass.
FACTOR_LEGENDS = ("Tumour", "Microenvironment", "Other tissue")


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
