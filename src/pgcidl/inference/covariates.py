"""Predicting from a model's covariates: alone, and together with the slides."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from pgcidl.dataset.cohort import SlideInput
from pgcidl.evaluation.metrics import Values
from pgcidl.inference.predictor import Predictor
from pgcidl.runs.covariates import write_covariates
from pgcidl.runs.folder import Run


def predict_with_covariates(
    run: Run,
    predictor: Predictor,
    bags: Sequence[Sequence[SlideInput]],
    folds_of: Mapping[str, tuple[int, ...]],
) -> None:
    """Write `covariates.csv` for predicted bags, if the table has all of the model's covariates."""
    columns = predictor.model.card.columns.get("covariates", ())
    filled = {name for bag in bags for slide in bag for name, _ in slide.row.extra}
    if not columns or (run.command == "predict" and not filled >= set(columns)):
        return
    model_of, found = functools.cache(predictor.model.covariates), dict[str, Values]()
    for bag in bags:
        folds, cells = folds_of[bag[0].slide_id], [[[*map(s.row.cell, columns)] for s in bag]]
        calibration = predictor.calibration(folds)
        shifted = run.slide(bag[0].slide_id).answer.logits
        logits = (np.array([[*shifted.values()]]) - calibration.shift) / calibration.gain
        by_fold = [(m.alone(cells)[0], m.together(cells, logits)[0]) for m in map(model_of, folds)]
        values = run.target.plain_values(np.mean(by_fold, axis=0), calibration)
        found |= dict.fromkeys((slide.slide_id for slide in bag), values)
    write_covariates(run, found)
