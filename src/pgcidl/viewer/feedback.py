"""What readers record: verdicts on the maps, and strokes that correct them."""

import dataclasses
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from pgcidl._csv import csv_text
from pgcidl._errors import PgcidlError
from pgcidl._names import safe_name, spelling_key
from pgcidl.formats import REVIEW
from pgcidl.outlines.corrections import Stroke, marks_of, read_strokes, write_strokes
from pgcidl.outlines.marks import UNMARKED
from pgcidl.results.slide import SlideResult
from pgcidl.viewer.catalogue import ViewedRun

REVIEWS_FILE = "reviews.csv"
_REVIEWS_FOLDER = "reviews"
_STROKES_FOLDER = "corrections"
_COLUMNS = ("slide_id", "model", "label", "prediction", "reader", "verdict", "comment", "time")
_POINTS = 4  # along a tile's side
_FITTED_TILES = 5000  # at most, of the painted tiles and of the others, which hold the map in place
_PENALTY = 0.1
_PAINT_WEIGHT = 3  # of all painted tiles together, against all the others

Reader = Annotated[str, Field(max_length=100)]
Verdict = Literal["right", "wrong", ""]
Comment = Annotated[str, Field(max_length=10_000)]


@dataclass(frozen=True)
class Review:
    reader: Reader
    verdict: Verdict
    comment: Comment
    slide_id: str
    time: str


@dataclass(frozen=True)
class ReviewChange:
    """What a reader has changed. The rest stays as it is stored, whatever another tab has saved."""

    reader: Reader
    verdict: Verdict | None = None
    comment: Comment | None = None


@dataclass(frozen=True)
class StrokeChange:
    """A stroke to `add`, or the last one to `undo`. With neither, the strokes are only read."""

    reader: Reader
    add: Stroke | None = None
    undo: bool = False


def save_review(run: ViewedRun, slide_id: str, change: ReviewChange) -> None:
    """Save a review as a new file, so that no save can overwrite another."""
    by_reader = {r.reader: r for r in current_reviews(run) if r.slide_id == slide_id}
    earlier = by_reader.get(change.reader, Review(change.reader, "", "", slide_id, ""))
    changed = {name: value for name, value in vars(change).items() if value is not None}
    now = datetime.now(UTC)
    review = dataclasses.replace(earlier, **changed, time=f"{now:%FT%TZ}")
    name = f"{now:%Y%m%d-%H%M%S-%f}-{uuid.uuid4().hex[:8]}.json"
    REVIEW.write(run.folder / _REVIEWS_FOLDER / name, dataclasses.asdict(review))


def current_reviews(run: ViewedRun) -> list[Review]:
    """Each reader's latest review of each slide, unless it was withdrawn."""
    last = {(r.slide_id, r.reader): r for r in _stored(run).values() if r}
    return [review for review in last.values() if review.verdict or review.comment]


def damaged_reviews(runs: list[ViewedRun]) -> list[str]:
    return [path.name for run in runs for path, review in _stored(run).items() if not review]


def _stored(run: ViewedRun) -> dict[Path, Review | None]:
    """The run's review files, oldest first. A damaged one has None."""
    found: dict[Path, Review | None] = {}
    for path in sorted((run.folder / _REVIEWS_FOLDER).glob("[!.]*.json")):
        try:
            found[path] = REVIEW.read(path, Review)
        except (PgcidlError, OSError):
            found[path] = None
    return found


def review_table(runs: list[ViewedRun]) -> str:
    rows = []
    for run in runs:
        for review in current_reviews(run):
            row = run.row(review.slide_id)
            opinion = review.reader, review.verdict, review.comment, review.time
            rows.append((row.slide_id, run.label, row.label, row.prediction, *opinion))
    return csv_text(_COLUMNS, rows)


def strokes_path(folder: Path, reader: str, slide_id: str) -> Path:
    """The file of a reader's strokes. Each reader has a folder, which `--outlines` takes."""
    name = spelling_key(reader)
    if not name:
        raise PgcidlError("Type your name first: corrections are kept by reader.")
    return folder / _STROKES_FOLDER / safe_name(name) / f"{safe_name(slide_id)}.geojson"


def change_strokes(path: Path, slide: SlideResult, change: StrokeChange) -> list[Stroke]:
    """Apply a change to the stored strokes, and return them."""
    strokes = read_strokes(path, slide.bounds_origin) if path.is_file() else []
    if change.add or change.undo:
        strokes = [*strokes, change.add] if change.add else strokes[:-1]
        if strokes:
            write_strokes(path, strokes, slide.bounds_origin)
        else:
            path.unlink(missing_ok=True)  # so that the slide does not count as corrected
    return strokes


def preview(
    slide: SlideResult, features: NDArray[np.floating], strokes: Sequence[Stroke]
) -> NDArray[np.int64]:
    """Each tile's factor after the strokes: as painted, and changed on tiles that look alike.

    A ridge regression learns the change on the painted tiles, and no change on the others.
    """
    assert slide.tile_factors is not None
    steps = (np.arange(_POINTS) + 0.5) * slide.map_geometry.side_px / _POINTS
    x = slide.coords[:, :1, None] + steps
    y = slide.coords[:, 1:, None] + steps[:, None]
    marks = marks_of(strokes).at(x, y)  # (tiles, points, points)
    is_painted = (marks != UNMARKED).any((1, 2))
    if not is_painted.any():
        return slide.tile_factors
    shares = (marks[..., None] == np.arange(3)).mean((1, 2))  # (tiles, factors)
    current = np.eye(3)[slide.tile_factors]
    painted = _thinned(np.flatnonzero(is_painted))
    others = _thinned(np.flatnonzero(~is_painted))
    covered = shares[painted].sum(1)
    painted_weights = _PAINT_WEIGHT * covered / covered.sum()
    weights = np.r_[painted_weights, np.ones(len(others)) / max(1, len(others))]
    painted_changes = shares[painted] / covered[:, None] - current[painted]
    changes = np.r_[painted_changes, np.zeros((len(others), 3))]
    fitted = features[np.r_[painted, others]]
    mean = fitted.mean(0, float)
    spread = fitted.std(0, float).clip(1e-9)
    inputs = (fitted - mean) / spread
    weighted = inputs.T * weights
    slopes = np.linalg.solve(weighted @ inputs + _PENALTY * np.eye(len(mean)), weighted @ changes)
    slopes /= spread[:, None]
    mean_change = weights @ changes / weights.sum()
    after = current + features @ slopes.astype(np.float32) - mean @ slopes + mean_change
    return np.where(shares.sum(1) >= 0.5, shares.argmax(1), after.argmax(1))


def _thinned(rows: NDArray[np.intp]) -> NDArray[np.intp]:
    return rows[:: 1 + len(rows) // _FITTED_TILES]
