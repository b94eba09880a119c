"""Readers' verdicts on the maps. Each save is a new file, so none can overwrite another."""

import dataclasses
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Literal

from pydantic import Field

from pgcidl._csv import csv_text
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
class Review(Opinion):
    slide_id: str
    time: str


def save_review(run: ViewedRun, slide_id: str, opinion: Opinion) -> None:
    now = datetime.now(UTC)
    review = Review(**dataclasses.asdict(opinion), slide_id=slide_id, time=f"{now:%FT%TZ}")
    name = f"{now:%Y%m%d-%H%M%S-%f}-{uuid.uuid4().hex[:8]}.json"
    REVIEW.write(run.folder / _FOLDER / name, dataclasses.asdict(review))


def current_reviews(run: ViewedRun) -> list[Review]:
    """Each reader's latest review of each slide, unless it was withdrawn."""
    paths = sorted((run.folder / _FOLDER).glob("[!.]*.json"))
    last = {(r.slide_id, r.reader): r for r in (REVIEW.read(p, Review) for p in paths)}
    return [review for review in last.values() if review.verdict or review.comment]


def review_table(runs: list[ViewedRun]) -> str:
    rows = []
    for run in runs:
        for review in current_reviews(run):
            row = run.row(review.slide_id)
            known = run.label, row.label, row.prediction
            rows.append((row.slide_id, *known, *(getattr(review, c) for c in _COLUMNS[4:])))
    return csv_text(_COLUMNS, rows)
