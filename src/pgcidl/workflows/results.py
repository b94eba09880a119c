"""What the workflows return in Python: their tables as DataFrames, and their main figure."""

import functools
import html
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import ParamSpec
from urllib.parse import unquote

import pandas as pd
from matplotlib.figure import Figure

from pgcidl._csv import read_csv
from pgcidl._errors import PgcidlError
from pgcidl.reporting.main_chart import main_chart
from pgcidl.reporting.verdict import headline
from pgcidl.runs import layout
from pgcidl.runs.evaluated import with_last_labels
from pgcidl.runs.folder import Run
from pgcidl.runs.result import Result

P = ParamSpec("P")
_TEXT = "slide_id", "patient_id", "site", "fold", "status", "message", "seen_in_training", "rule"
_CLASSES = "label", "prediction", "conformal_set", "threshold_call"


class Results(Result):
    """The outcome of `train`, `predict`, `evaluate` or `compare`.

    `out` is the output folder, `report` its page, `metrics` its scores, and `failed` has a message
    for each slide that failed. A comparison's and several targets' tables have a column `run` more.
    """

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
        if self._runs() != [self.out] or not (self.metrics or {}).get("n"):
            raise PgcidlError("Only one model's scored predictions can be drawn. See the report.")
        run = Run.read_finished(self.out)
        rows = run.scoring.scored(with_last_labels(self.out, run.predictions()))
        return main_chart(run, self.metrics or {}, rows)

    def _runs(self) -> list[Path]:
        if (self.out / layout.PREDICTIONS_FILE).is_file():
            return [self.out]
        patterns = (f"{depth}/{layout.PREDICTIONS_FILE}" for depth in ("*", "*/*"))
        found = (path.parent for pattern in patterns for path in self.out.glob(pattern))
        return sorted(own for own in found if not own.name.startswith(layout.BEFORE_RETRY))

    def _table(self, name: str) -> pd.DataFrame:
        tables = []
        for folder in (folder for folder in self._runs() if (folder / name).is_file()):
            text = _TEXT + _CLASSES * (not Run.read_finished(folder).target.is_number)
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
            lines[:0] = headline(Run.read_finished(self.out), self.metrics)
        lines.append(f"The results are in {self.report or self.out}.")
        page = "".join(f"<p>{html.escape(line)}</p>" for line in lines)
        return page + (self.predictions.to_html(max_rows=10, index=False) if self._runs() else "")


def _typed(cells: "pd.Series[str]") -> "pd.Series":
    filled = cells.where(cells != "")
    if set(cells) - {""} and set(cells) <= {"true", "false", ""}:
        return filled.map({"true": True, "false": False}).astype("boolean")
    with suppress(ValueError):
        # pandas' own parser may lose a digit.
        return cells.astype(int) if cells.str.isdecimal().all() else filled.astype(float)
    return cells


def with_tables(workflow: Callable[P, Result]) -> Callable[P, Results]:
    @functools.wraps(workflow)
    def call(*args: P.args, **kwargs: P.kwargs) -> Results:
        return Results(**vars(workflow(*args, **kwargs)))

    return call
