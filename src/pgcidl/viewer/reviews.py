"""Readers' verdicts on the maps. Each save is a new file, so none can overwrite another."""

import dataclasses
import uuid
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from pgcidl._csv import csv_text
from pgcidl._errors import PgcidlError
from pgcidl.formats import REVIEW
from pgcidl.viewer.catalogue import ViewedRun

REVIEWS_FILE = "reviews.csv"
_FOLDER = "reviews"
_COLUMNS = ("slide_id", "model", "label", "prediction", "reader", "verdict", "comment", "time")


@dataclass(frozen=True)
class Opinion:
    reader: Annotated[str, Field(max_length=100)]
    verdict: Literal["right", "wrong", ""]
    comment: Annotated[str, Field(max_length=10_000)]


@dataclass(frozen=True)
class Change:
    """What a reader has changed. The rest stays as it is stored, whatever another tab has saved."""

    reader: Annotated[str, Field(max_length=100)]
    verdict: Literal["right", "wrong", ""] | None = None
    comment: Annotated[str, Field(max_length=10_000)] | None = None


@dataclass(frozen=True)
class Review(Opinion):
    slide_id: str
    time: str


def save_review(run: ViewedRun, slide_id: str, change: Change) -> None:
    now, key = datetime.now(UTC), (slide_id, change.reader)
    own = next((r for r in current_reviews(run) if (r.slide_id, r.reader) == key), None)
    changed = {name: value for name, value in vars(change).items() if value is not None}
    review = dataclasses.replace(
        own or Review("", "", "", slide_id, ""), **changed, time=f"{now:%FT%TZ}"
    )
    name = f"{now:%Y%m%d-%H%M%S-%f}-{uuid.uuid4().hex[:8]}.json"
    REVIEW.write(run.folder / _FOLDER / name, dataclasses.asdict(review))


def current_reviews(run: ViewedRun) -> list[Review]:
    """Each reader's latest review of each slide, unless it was withdrawn."""
    last = {(r.slide_id, r.reader): r for r in _stored(run).values() if r}
    return [review for review in last.values() if review.verdict or review.comment]


def damaged_reviews(runs: list[ViewedRun]) -> list[str]:
    return [path.name for run in runs for path, review in _stored(run).items() if not review]


def _stored(run: ViewedRun) -> dict[Path, Review | None]:
    found = dict[Path, Review | None].fromkeys(sorted((run.folder / _FOLDER).glob("[!.]*.json")))
    for path in found:
        with suppress(PgcidlError, OSError):
            found[path] = REVIEW.read(path, Review)
    return found


def review_table(runs: list[ViewedRun]) -> str:
    rows = []
    for run in runs:
        for review in current_reviews(run):
            row = run.row(review.slide_id)
            known = run.label, row.label, row.prediction
            rows.append((row.slide_id, *known, *(getattr(review, c) for c in _COLUMNS[4:])))
    return csv_text(_COLUMNS, rows)
