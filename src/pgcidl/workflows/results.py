"""What the workflows return in Python: their tables as DataFrames, and their main figure."""

from __future__ import annotations

import difflib
import html
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import numpy as np
import pandas as pd

from pgcidl._calls import checks_call, shown
from pgcidl._csv import read_csv
from pgcidl._errors import PgcidlError, SlideError
from pgcidl._names import some_of
from pgcidl.features.bags import BagFile
from pgcidl.reporting.story import Story
from pgcidl.results.arrays import MapArrays, as_anndata, fine_arrays, tile_arrays
from pgcidl.results.slide import SlideResult
from pgcidl.runs import layout
from pgcidl.runs.explored import Explored
from pgcidl.runs.run import FinishedRun
from pgcidl.runs.slides import SlideRecords, read_origins
from pgcidl.runs.tables import read_failures, read_predictions

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TEXT = "slide_id", "patient_id", "site", "fold", "status", "message", "seen_in_training", "rule"
_CLASSES = "label", "prediction", "conformal_set", "threshold_call"


@dataclass(frozen=True, kw_only=True)
class Result:
    """The outcome of a command.

    `out` is the output folder, `report` its page, `metrics` its scores, and `failed` has a message
    for each slide or model that failed. A comparison's and several targets' tables have a column
    `run` more. A dry run has only a `plan`.
    """

    out: Path
    report: Path | None = None
    metrics: dict[str, Any] | None = None
    plan: dict[str, Any] | None = None
    failed: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, run: FinishedRun) -> Result:
        return cls.in_folder(run.folder, run.metrics(), read_failures(run.folder))

    @classmethod
    def in_folder(cls, out: Path, metrics: dict[str, Any], failed: dict[str, str]) -> Result:
        return cls(out=out, report=out / layout.REPORT_FILE, metrics=metrics, failed=failed)

    @property
    def predictions(self) -> pd.DataFrame:
        """`predictions.csv` as a DataFrame."""
        return self._table(layout.PREDICTIONS_FILE)

    @property
    def measurements(self) -> pd.DataFrame:
        """`measurements.csv` as a DataFrame."""
        return self._table(layout.MEASUREMENTS_FILE)

    @property
    def tissue_types(self) -> pd.DataFrame:
        """Each tissue type's name, share of the tiles, and part of the decision."""
        found = (self.metrics or {}).get("tissue_types")
        if not found:
            raise PgcidlError(
                f"{self.out} has no tissue types. One model has them if it was trained with maps, "
                "on frozen features of tiles."
            )
        table = pd.DataFrame({"name": found["name"], "share": found["share"]})
        for label, group in found["by_label"].items():
            table[f"share_{label}"] = group["share"]
        if found["part"]:
            parts = [(part["value"], *(part["ci"] or (None, None))) for part in found["part"]]
            table[["part", "part_low", "part_high"]] = np.array(parts, float)
        return table.set_axis(pd.RangeIndex(1, len(table) + 1, name="type"))

    @checks_call
    def plot(self) -> Figure:
        """Draw the ROC curves, the survival curves, or the predictions against the labels."""
        from pgcidl.reporting.charts import main_chart

        if self._runs() != [self.out] or not (self.metrics or {}).get("n"):
            raise PgcidlError("Only one model's scored predictions can be drawn. See the report.")
        return main_chart(Story.open(self.out))

    @checks_call
    def map(self, slide_id: str, *, run: str | None = None) -> MapArrays:
        """A slide's map of tiles as arrays. `run` chooses among several models or targets."""
        return tile_arrays(_mapped(self._run(run), slide_id))

    @checks_call
    def fine_map(self, slide_id: str, *, run: str | None = None) -> MapArrays:
        """A slide's fine map as arrays. `run` chooses among several models or targets."""
        return fine_arrays(_mapped(self._run(run), slide_id))

    @checks_call
    def to_anndata(self, slide_id: str, *, run: str | None = None) -> Any:
        """A slide's tiles as AnnData, as from an answer. Its feature file must still be there."""
        finished = self._run(run)
        slide = _mapped(finished, slide_id)
        return as_anndata([slide], [_features(finished, slide)])

    def _run(self, name: str | None) -> FinishedRun:
        """The folder's own run or, of several, the one with this value in the column `run`."""
        runs = {unquote(folder.name): folder for folder in self._runs()}
        if not runs:
            raise PgcidlError(f"{self.out} has no predictions, and so no maps.")
        if name is None and len(runs) == 1:
            (name,) = runs
        if not isinstance(name, str) or name not in runs:
            raise PgcidlError(f"run cannot be {shown(name)}. Choose from: {', '.join(runs)}.")
        return FinishedRun.open(runs[name])

    def _runs(self) -> list[Path]:
        name = layout.PREDICTIONS_FILE
        if (self.out / name).is_file():
            return [self.out]
        found = [*self.out.glob(f"*/{name}"), *self.out.glob(f"*/*/{name}")]
        return sorted(p.parent for p in found if not p.parent.name.startswith(layout.BEFORE_RETRY))

    def _table(self, name: str) -> pd.DataFrame:
        tables = []
        for folder in self._runs():
            if not (folder / name).is_file():
                continue
            text = _TEXT if FinishedRun.open(folder).target.is_number else _TEXT + _CLASSES
            table = pd.DataFrame(read_csv(folder / name))
            for column in table.columns.difference(list(text)):
                table[column] = _typed(table[column])
            tables.append(table if folder == self.out else table.assign(run=unquote(folder.name)))
        if not tables:
            raise PgcidlError(f"{self.out} has no {name}.")
        return pd.concat(tables, ignore_index=True)

    def _repr_html_(self) -> str:
        lines = [f"{name}: {message}" for name, message in self.failed.items()]
        if self.metrics and self._runs() == [self.out]:
            lines[:0] = Story.open(self.out).headline
        lines.append(f"The results are in {self.report or self.out}.")
        page = "".join(f"<p>{html.escape(line)}</p>" for line in lines)
        return page + (self.predictions.to_html(max_rows=10, index=False) if self._runs() else "")


@dataclass(frozen=True, kw_only=True)
class Exploration(Result):
    """The outcome of `explore`."""

    @property
    def shares(self) -> pd.DataFrame:
        """`tissue_types.csv` as a DataFrame."""
        table = pd.DataFrame(read_csv(self.out / layout.TYPE_SHARES_FILE))
        numbers = table.columns.difference(list(_TEXT))
        return table.assign(**{column: _typed(table[column]) for column in numbers})

    @property
    def findings(self) -> list[str]:
        """The sentences with which the report starts."""
        from pgcidl.reporting.tissue_types import findings

        explored = Explored.read(self.out)
        return findings(explored) if explored else []

    def _repr_html_(self) -> str:
        lines = *self.findings, f"The results are in {self.report}."
        page = "".join(f"<p>{html.escape(line)}</p>" for line in lines)
        return page + self.shares.round(2).to_html(max_rows=10, index=False)


def _mapped(run: FinishedRun, slide_id: str) -> SlideResult:
    """A slide's record with its tiles and maps, or the cause that it has none."""
    rows = {row.slide_id: row for row in read_predictions(run)}
    if not isinstance(slide_id, str):
        raise PgcidlError(f"slide_id cannot be {shown(slide_id)}. Give one slide's id, as text.")
    if slide_id not in rows:
        close = difflib.get_close_matches(slide_id, rows, n=1)
        remedy = f"Did you mean {close[0]}?" if close else f"Choose from: {some_of(rows)}."
        raise PgcidlError(f"{run.folder} has no prediction for {slide_id!r}. {remedy}")
    if not rows[slide_id].answer:
        raise PgcidlError(f"{slide_id} failed, so it has no map. {rows[slide_id].message}")
    return SlideRecords(run).with_tiles(slide_id)


def _features(run: FinishedRun, slide: SlideResult) -> np.ndarray:
    """A slide's features from where the run read them. Of trained encoders, the first fold's."""
    origin = read_origins(run.folder).slides[slide.slide_id]
    path = Path(next(iter(origin.features.values())))
    with suppress(OSError, SlideError):
        file = BagFile.checked(path, origin.mpp)
        bag = file.read()
        is_same_encoder = file.header.encoder.name == run.features.encoder
        has_same_tiles = len(bag.features) == slide.tiles
        if slide.geometry:
            has_same_tiles = bag.coords is not None and np.array_equal(bag.coords, slide.coords)
        if is_same_encoder and has_same_tiles:
            return bag.features
    raise PgcidlError(
        f"The features of {slide.slide_id} are no longer in {path}. Put them back, or give the "
        "slide to the model from pgcidl.load and call to_anndata() on its answer."
    )


def _typed(cells: pd.Series[str]) -> pd.Series:
    filled = cells.where(cells != "")
    if set(cells) - {""} and set(cells) <= {"true", "false", ""}:
        return filled.map({"true": True, "false": False}).astype("boolean")
    with suppress(ValueError):
        # pandas' own parser may lose a digit.
        return cells.astype(int) if cells.str.isdecimal().all() else filled.astype(float)
    return cells
