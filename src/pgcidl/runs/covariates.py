"""`covariates.csv`, and what the slides add to the covariates."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pgcidl._csv import as_written, read_csv, write_csv
from pgcidl.evaluation.intervals import estimate, estimate_gap
from pgcidl.evaluation.metrics import Values
from pgcidl.evaluation.predictions import Prediction, patient_numbers
from pgcidl.runs.folder import Run
from pgcidl.runs.layout import COVARIATES_FILE
from pgcidl.runs.scoring import Scoring

_SOURCES = "covariates_alone", "together"


def write_covariates(run: Run, values: Mapping[str, Values]) -> None:
    """Store each slide's values (2, outputs): from the covariates alone, and with the slides."""
    rows = ([slide_id, *own.ravel().tolist()] for slide_id, own in values.items())
    write_csv(run.folder / COVARIATES_FILE, ["slide_id", *_columns(run)], rows)


def score_covariates(
    run: Run, predictions: Sequence[Prediction], scoring: Scoring
) -> dict[str, Any] | None:
    """The main metric of the covariates, the slides and both, and what the slides have `added`."""
    if not (path := run.folder / COVARIATES_FILE).is_file():
        return None
    if not (rows := scoring.scored(predictions)):
        return None
    target, by_unit = run.target, defaultdict(list)
    with as_written(path):
        stored = {row["slide_id"]: [float(row[c]) for c in _columns(run)] for row in read_csv(path)}
        for row in (row for row in predictions if row.answer):
            by_unit[scoring.unit_of(row)].append(stored[row.slide_id])
    means = np.array([np.mean(by_unit[scoring.unit_of(row)], axis=0) for row in rows])
    # A mean of equal values must not break a tie by its rounding.
    alone, together = np.hsplit(means.round(12), 2)
    (truth, slides), patients = target.arrays(rows), patient_numbers(rows)
    metric = target.metrics[target.main_metric]
    sources = {"covariates_alone": alone, "slides_alone": slides, "together": together}
    return {
        "columns": run.columns["covariates"],
        "metric": target.main_metric,
        **{name: estimate({"": metric}, truth, own, patients)[""] for name, own in sources.items()},
        "added": estimate_gap(metric, truth, alone, together, patients),
    }


def _columns(run: Run) -> list[str]:
    return [f"{source}_{output}" for source in _SOURCES for output in run.target.outputs]
