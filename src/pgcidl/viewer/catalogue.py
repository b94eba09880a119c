"""What is viewed: the runs of a folder, and where their slides and feature files are now."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import pandas as pd

from pgcidl._csv import as_written
from pgcidl._errors import PgcidlError
from pgcidl._names import is_feature_file, slide_id_of, some_of, spelling_key
from pgcidl._notices import Notices
from pgcidl._units import Geometry
from pgcidl.compute.cache import Cache
from pgcidl.dataset.files import find_files
from pgcidl.formats import COMPARISON
from pgcidl.reporting.slide_entries import in_reading_order
from pgcidl.reporting.story import Story
from pgcidl.reporting.tissue_types import write_explore_report
from pgcidl.results.answers import OK, Prediction
from pgcidl.runs.explored import Explored
from pgcidl.runs.layout import COMPARISON_FILE, TILES_FILE, slide_folder
from pgcidl.runs.run import FinishedRun
from pgcidl.runs.slides import Origins, SlideOrigin, SlideRecords, read_origins, read_tiles, size_of
from pgcidl.runs.tables import read_predictions
from pgcidl.slides.formats.dicom import one_path_per_slide
from pgcidl.workflows.scoring import show_type_names


@dataclass(frozen=True, eq=False)
class Viewed(ABC):
    """An output folder in the viewer. `rows` is by slide id, in reading order."""

    label: str
    folder: Path
    rows: dict[str, Prediction]
    origins: Origins

    def row(self, slide_id: str) -> Prediction:
        absent = Prediction(slide_id, status="absent", message="This model did not predict it.")
        return self.rows.get(slide_id, absent)

    @property
    def gives_maps(self) -> bool:
        return True

    @abstractmethod
    def geometry(self, slide_id: str) -> Geometry | None: ...

    @abstractmethod
    def tiles(self, slide_id: str) -> pd.DataFrame:
        """The `tiles.csv` of a slide that has a map."""

    @abstractmethod
    def show_type_names(self) -> None:
        """Bring the folder's report up to date with the names of the tissue types."""


@dataclass(frozen=True, eq=False)
class ViewedRun(Viewed):
    """A finished run of `train` or `predict`."""

    story: Story
    slides: SlideRecords

    @classmethod
    def open(cls, folder: Path, label: str = "") -> "ViewedRun":
        story = Story.open(folder)
        run = story.run
        rows = {row.slide_id: row for row in in_reading_order(read_predictions(run))}
        return cls(
            label or run.model.name, folder, rows, read_origins(folder), story, SlideRecords(run)
        )

    @property
    def record(self) -> FinishedRun:
        return self.story.run

    @property
    def gives_maps(self) -> bool:
        return not self.record.model.why_no_map

    def geometry(self, slide_id: str) -> Geometry | None:
        return self.slides[slide_id].geometry

    def tiles(self, slide_id: str) -> pd.DataFrame:
        return self.slides.with_map(slide_id).table

    def show_type_names(self) -> None:
        show_type_names(self.record)


@dataclass(frozen=True, eq=False)
class ViewedExploration(Viewed):
    """The output of `explore`. Its rows have no answers."""

    explored: Explored

    @classmethod
    def of(cls, folder: Path, explored: Explored) -> "ViewedExploration":
        rows = {
            name: Prediction(name, label=slide.label, patient_id=slide.patient_id, site=slide.site)
            for name, slide in explored.slides.items()
        }
        for name, message in explored.failed.items():
            rows[name] = Prediction(name, status="failed", message=message)
        return cls("", folder, rows, read_origins(folder), explored)

    def geometry(self, slide_id: str) -> Geometry | None:
        if slide_id in self.explored.failed:
            raise PgcidlError(self.explored.failed[slide_id])
        return self.explored.slides[slide_id].geometry

    def tiles(self, slide_id: str) -> pd.DataFrame:
        path = slide_folder(self.folder, slide_id) / TILES_FILE
        count = sum(self.explored.slides[slide_id].tiles)
        with as_written(path):
            return read_tiles(path, count)[["x", "y", "size", "tissue_type"]]

    def show_type_names(self) -> None:
        write_explore_report(self.folder, self.explored)


def open_runs(folder: Path) -> list[Viewed]:
    """The folder's own run or exploration, or a run for each model of a comparison."""
    if explored := Explored.read(folder):
        return [ViewedExploration.of(folder, explored)]
    table = folder / COMPARISON_FILE
    if not table.is_file():
        return [ViewedRun.open(folder)]
    models = COMPARISON.read(table, dict[str, Any])["models"]
    places = {m["label"]: folder / m["folder"] for m in models if m["status"] == OK}
    if gone := [str(place) for place in places.values() if not place.is_dir()]:
        raise PgcidlError(
            f"{folder} compares runs that are no longer in {some_of(gone)}. Put them back, or "
            "run `pgcidl compare` again."
        )
    return [ViewedRun.open(place, label) for label, place in places.items()]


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
