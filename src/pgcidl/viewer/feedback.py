"""What readers record: verdicts on the maps, and strokes that correct them."""

import dataclasses
import shutil
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import unquote

from pydantic import Field

from pgcidl._csv import csv_text
from pgcidl._errors import PgcidlError
from pgcidl._names import safe_name, spelling_key
from pgcidl.formats import REVIEW
from pgcidl.outlines.corrections import Stroke, read_strokes, write_strokes
from pgcidl.results.slide import SlideResult
from pgcidl.viewer.catalogue import ViewedRun

REVIEWS_FILE = "reviews.csv"
_REVIEWS_FOLDER = "reviews"
_STROKES_FOLDER = "corrections"
_COLUMNS = ("slide_id", "model", "label", "prediction", "reader", "verdict", "comment", "time")
_MAX_NAME_BYTES = 255  # of a folder's name

Verdict = Literal["right", "wrong", ""]
Comment = Annotated[str, Field(max_length=10_000)]


class ReaderNameError(PgcidlError):
    """Nothing can be saved under this name. The page keeps the work for the next one."""


@dataclass(frozen=True)
class Review:
    reader: str
    verdict: Verdict
    comment: Comment
    slide_id: str
    time: str


@dataclass(frozen=True)
class ReviewChange:
    """What a reader has changed. The rest stays as it is stored, whatever another tab has saved."""

    reader: str
    verdict: Verdict | None = None
    comment: Comment | None = None


@dataclass(frozen=True)
class StrokeChange:
    """A stroke to `add` or to `remove`. With neither, the strokes are only read."""

    reader: str
    add: Stroke | None = None
    remove: Stroke | None = None


def folder_name(reader: str) -> str:
    """The name of a reader's folder, which is the same in any letter case. It checks the name."""
    name = safe_name(spelling_key(reader))
    if not name:
        raise ReaderNameError("Type your name first: work is kept by reader.")
    size = max(len(name.encode()), len(reader.encode()))
    if size > _MAX_NAME_BYTES:
        raise ReaderNameError(
            f"This name takes {size:,} bytes, and the limit is {_MAX_NAME_BYTES}, because it "
            "names a folder. Type a shorter one."
        )
    return name


def reviews_by(reader: str, reviews: list[Review]) -> dict[str, Review]:
    """A reader's review of each slide, in whichever letter case they typed their name.

    Earlier releases could store a review for each spelling. All of those stay, and the one that
    the reader edits is that of the exact spelling, or else the latest.
    """
    key = spelling_key(reader)
    found = [review for review in reviews if key and spelling_key(review.reader) == key]
    found.sort(key=lambda review: (review.reader == reader, review.time))
    return {review.slide_id: review for review in found}


def save_review(run: ViewedRun, slide_id: str, change: ReviewChange) -> None:
    """Save a review as a new file, so that no save can overwrite another."""
    folder_name(change.reader)
    by_slide = reviews_by(change.reader, current_reviews(run))
    spelling = next((review.reader for review in by_slide.values()), change.reader)
    earlier = by_slide.get(slide_id, Review(spelling, "", "", slide_id, ""))
    fields: dict[str, Any] = {"verdict": change.verdict, "comment": change.comment}
    changed = {name: value for name, value in fields.items() if value is not None}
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


def painted_slides(viewed: Path) -> set[str]:
    """The ids of the slides that any reader has painted."""
    return {unquote(path.stem) for path in (viewed / _STROKES_FOLDER).glob("[!.]*/*.geojson")}


@dataclass(frozen=True)
class Corrections:
    """One reader's strokes, in the `folder` that `--outlines` takes.

    `learnt` is the same reader's folder in an earlier run, if this run was trained from it. Its
    strokes are carried along, so that each round of training has those of all rounds.
    """

    folder: Path
    learnt: Path | None

    @classmethod
    def of(cls, reader: str, viewed: Path, run: ViewedRun) -> "Corrections":
        name = folder_name(reader)
        outlines = Path(run.origins.options.get("outlines", ""))
        is_readers = outlines.parts[-2:] == (_STROKES_FOLDER, name) and outlines.is_dir()
        return cls(viewed / _STROKES_FOLDER / name, outlines if is_readers else None)

    @property
    def _current(self) -> Path:
        return self.learnt if self.learnt and not self.folder.is_dir() else self.folder

    def slide_ids(self) -> list[str]:
        return [unquote(path.stem) for path in self._current.glob("*.geojson")]

    def strokes(self, slide: SlideResult) -> list[Stroke]:
        return _strokes_in(self._current, slide)

    def learnt_strokes(self, slide: SlideResult) -> list[Stroke]:
        return _strokes_in(self.learnt, slide) if self.learnt else []

    def change(self, slide: SlideResult, change: StrokeChange) -> None:
        """Store a change. The page may send it twice, if the first answer was lost."""
        strokes = self.strokes(slide)
        if change.add and change.add not in strokes[-1:]:
            strokes.append(change.add)
        elif change.remove in strokes:
            del strokes[max(at for at, stroke in enumerate(strokes) if stroke == change.remove)]
        else:
            return
        if self._current != self.folder:
            whole = shutil.copytree(self._current, self.folder.with_name(f".{uuid.uuid4().hex}"))
            Path(whole).rename(self.folder)
        path = _strokes_file(self.folder, slide)
        if strokes:
            write_strokes(path, strokes, slide.bounds_origin)
        else:
            path.unlink()  # so that the slide does not count as corrected


def _strokes_file(folder: Path, slide: SlideResult) -> Path:
    return folder / f"{safe_name(slide.slide_id)}.geojson"


def _strokes_in(folder: Path, slide: SlideResult) -> list[Stroke]:
    path = _strokes_file(folder, slide)
    return read_strokes(path, slide.bounds_origin) if path.is_file() else []
