"""What the workflows return in Python: their tables as DataFrames, and their main figure."""

from __future__ import annotations

import html
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import pandas as pd

from pgcidl._csv import read_csv
from pgcidl._errors import PgcidlError
from pgcidl.reporting.story import Story
from pgcidl.runs import layout
from pgcidl.runs.explored import Explored
from pgcidl.runs.run import FinishedRun
from pgcidl.runs.tables import read_failures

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

    def plot(self) -> Figure:
        """Draw the ROC curves, the survival curves, or the predictions against the labels."""
        from pgcidl.reporting.charts import main_chart

        if self._runs() != [self.out] or not (self.metrics or {}).get("n"):
            raise PgcidlError("Only one model's scored predictions can be drawn. See the report.")
        return main_chart(Story.open(self.out))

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


def _typed(cells: pd.Series[str]) -> pd.Series:
    filled = cells.where(cells != "")
    if set(cells) - {""} and set(cells) <= {"true", "false", ""}:
        return filled.map({"true": True, "false": False}).astype("boolean")
    with suppress(ValueError):
        # pandas' own parser may lose a digit.
        return cells.astype(int) if cells.str.isdecimal().all() else filled.astype(float)
    return cells
