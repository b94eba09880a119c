"""Readers' strokes on a map, and a preview of what a model would learn from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from pgcidl._errors import PgcidlError
from pgcidl._names import safe_name, spelling_key
from pgcidl.outlines.corrections import Stroke, marks_of, read_strokes, write_strokes
from pgcidl.outlines.marks import UNMARKED
from pgcidl.runs.slide import SlideResult

_FOLDER = "corrections"
_POINTS = 4  # along a tile's side
_ANCHORS = 5000  # unpainted tiles that hold the rest of the map in place
_PENALTY = 0.1
_PAINT_WEIGHT = 3  # of all painted tiles together, against all the others


@dataclass(frozen=True)
class Change:
    """A stroke to `add`, or the last one to `undo`. With neither, the strokes are only read."""

    reader: Annotated[str, Field(max_length=100)]
    add: Stroke | None = None
    undo: bool = False


def strokes_path(folder: Path, reader: str, slide_id: str) -> Path:
    """Each reader has a folder, which is what `--outlines` takes."""
    if not spelling_key(reader):
        raise PgcidlError("Type your name first: corrections are kept by reader.")
    return folder / _FOLDER / safe_name(spelling_key(reader)) / f"{safe_name(slide_id)}.geojson"


def load_strokes(path: Path, slide: SlideResult) -> list[Stroke]:
    return read_strokes(path, slide.bounds_origin) if path.is_file() else []


def save_strokes(path: Path, slide: SlideResult, strokes: Sequence[Stroke]) -> None:
    """A slide without strokes has no file, so it does not count as corrected."""
    if strokes:
        write_strokes(path, strokes, slide.bounds_origin)
    else:
        path.unlink(missing_ok=True)


def preview(
    slide: SlideResult, features: NDArray[np.floating], strokes: Sequence[Stroke]
) -> NDArray[np.int64]:
    """Each tile's factor after the strokes: as painted, and changed on tiles that look alike.

    A ridge regression learns the change on the painted tiles, and no change on the others.
    """
    coords, before = slide.coords, slide.tile_factors
    assert before is not None
    steps = (np.arange(_POINTS) + 0.5) * slide.map_geometry.side_px / _POINTS
    found = marks_of(strokes).at(coords[:, :1, None] + steps, coords[:, 1:, None] + steps[:, None])
    shares, current = (found[..., None] == np.arange(3)).mean((1, 2)), np.eye(3)[before]
    is_painted = (found != UNMARKED).any((1, 2))
    if not is_painted.any():
        return before
    painted, others = (np.flatnonzero(own) for own in (is_painted, ~is_painted))
    painted, others = (own[:: 1 + len(own) // _ANCHORS] for own in (painted, others))
    rows, covered = np.r_[painted, others], shares[painted].sum(1)
    weights = np.r_[
        _PAINT_WEIGHT * covered / covered.sum(), np.ones(len(others)) / max(1, len(others))
    ]
    changes = np.r_[
        shares[painted] / covered[:, None] - current[painted], np.zeros((len(others), 3))
    ]
    mean, spread = features[rows].mean(0, float), features[rows].std(0, float).clip(1e-9)
    inputs = (features[rows] - mean) / spread
    weighted = inputs.T * weights
    slopes = np.linalg.solve(weighted @ inputs + _PENALTY * np.eye(len(mean)), weighted @ changes)
    slopes /= spread[:, None]
    after = (
        current
        + features @ slopes.astype(np.float32)
        - mean @ slopes
        + weights @ changes / weights.sum()
    )
    return np.where(shares.sum(1) >= 0.5, shares.argmax(1), after.argmax(1))
