"""What is viewed: the runs of a folder, and where their slides and feature files are now."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from pgcidl._errors import PgcidlError
from pgcidl._names import is_feature_file, slide_id_of, spelling_key
from pgcidl._notices import Notices
from pgcidl.compute.cache import Cache
from pgcidl.dataset.files import find_files
from pgcidl.formats import COMPARISON
from pgcidl.reporting.slide_entries import in_reading_order
from pgcidl.reporting.story import Story
from pgcidl.results.answers import OK, Prediction
from pgcidl.runs.layout import COMPARISON_FILE
from pgcidl.runs.run import FinishedRun
from pgcidl.runs.slides import Origins, SlideOrigin, SlideRecords, read_origins, size_of
from pgcidl.runs.tables import read_predictions
from pgcidl.slides.formats.dicom import one_path_per_slide


@dataclass(frozen=True, eq=False)
class ViewedRun:
    """A finished run in the viewer. `rows` is by slide id, in reading order."""

    label: str
    folder: Path
    story: Story
    rows: dict[str, Prediction]
    slides: SlideRecords
    origins: Origins

    @classmethod
    def open(cls, folder: Path, label: str = "") -> "ViewedRun":
        story = Story.open(folder)
        run = story.run
        rows = {row.slide_id: row for row in in_reading_order(read_predictions(run))}
        return cls(
            label or run.model.name, folder, story, rows, SlideRecords(run), read_origins(folder)
        )

    @property
    def record(self) -> FinishedRun:
        return self.story.run

    def row(self, slide_id: str) -> Prediction:
        absent = Prediction(slide_id, status="absent", message="This model did not predict it.")
        return self.rows.get(slide_id, absent)


def open_runs(folder: Path) -> list[ViewedRun]:
    """The folder's own run, or one for each model of a comparison."""
    table = folder / COMPARISON_FILE
    if not table.is_file():
        return [ViewedRun.open(folder)]
    models = COMPARISON.read(table, dict[str, Any])["models"]
    return [ViewedRun.open(folder / m["folder"], m["label"]) for m in models if m["status"] == OK]


class Finder:
    """Finds slides and feature files where they were, or in the `folders` that the user gives."""

    def __init__(self, folders: Sequence[Path], cache: Cache) -> None:
        self.folders = folders
        self.cache = cache
        self._given: dict[tuple[str, bool], list[Path]] = defaultdict(list)
        files = find_files(folders, Notices()) if folders else []
        for path in one_path_per_slide(files):
            self._given[_key(path.name)].append(path)

    def slide(self, slide_id: str, origin: SlideOrigin) -> Path:
        """Find a slide. A file of the same name and another size must not get this slide's map."""
        name = _name(origin.path) if origin.path else slide_id
        given = self._given[_key(name)]
        if origin.size is None and len(given) > 1:
            raise PgcidlError(f"Several slides are named {name}. Give --slides only the right one.")
        places = [*given, Path(origin.path)] if origin.path else given
        found = [path for path in places if path.exists()]
        matching = [path for path in found if origin.size in (None, size_of(path))]
        if not matching:
            cause = f"{name} was not found"
            if found:
                cause = f"{found[0]} is not the file that was predicted"
            raise PgcidlError(f"{cause}. Start again with --slides and its folder.")
        return matching[0]

    def features(self, stored: str) -> Path | None:
        name = _name(stored)
        places = Path(stored), *self._given[_key(name)], self.cache.folder / "features" / name
        return next((path for path in places if path.is_file()), None)


def _name(path: str) -> str:
    return PureWindowsPath(path).name  # splits at both kinds of slash: a run may change systems


def _key(name: str) -> tuple[str, bool]:
    return spelling_key(slide_id_of(name)), is_feature_file(name)
