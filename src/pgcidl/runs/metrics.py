"""The content of `metrics.json`, as far as it is the same for every kind of target."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pgcidl._names import counted, natural_order, some_of
from pgcidl.evaluation.chance import LEVEL, p_against_chance
from pgcidl.evaluation.intervals import estimate_ratio
from pgcidl.evaluation.predictions import OK, SEEN_PATIENT, SEEN_SLIDE, Prediction, patient_numbers
from pgcidl.models.maps import REMOVED, RemovalCurves
from pgcidl.runs.scoring import Scoring
from pgcidl.targets.base import Target

_FEW_PATIENTS = 20


def summarise(
    predictions: Sequence[Prediction], scoring: Scoring, by_fold: Sequence[Prediction] = ()
) -> dict[str, Any]:
    """The metrics of all scored slides or patients, and of each fold's and site's.

    Where folds may test the same slide, `by_fold` has a row for each of them and each slide.
    """
    target, rows = scoring.target, scoring.scored(predictions)
    tested = (scoring.scored(own) for own in _grouped("fold", by_fold).values())
    folds = _metrics_by("fold", [row for own in tested for row in own] or rows, target)
    summary = {
        "level": scoring.level,
        **_metrics(rows, target),
        "p_against_chance": _p_against_chance(rows, scoring),
        **target.details(rows, scoring.cross_validated),
        "folds": folds,
        "across_folds": _across(folds, target) if len(folds) > 1 else None,
        "sites": _metrics_by("site", rows, target),
        "n_failed": sum(row.status != OK for row in predictions),
        "n_seen": sum(bool(row.seen) for row in predictions),
        "n_unlike": sum(bool(row.unlike) for row in predictions),
    }
    doubts = _doubts(summary, scoring.units(predictions), target)
    return summary | {"warnings": [*_flagged(predictions, scoring), *doubts]}


def faithfulness(slides: Sequence[tuple[str, RemovalCurves]]) -> dict[str, Any]:
    """The mean removal curves and the area between them, from each bag's patient and curves."""
    by_slide = [vars(curves) for _, curves in slides]
    orders = by_slide[0] if by_slide else {}
    return {
        **estimate_ratio([(patient, curves.area, 1) for patient, curves in slides]),
        "n": len(slides),
        "removed": REMOVED.round(2).tolist(),
        **{order: np.mean([s[order] for s in by_slide], axis=0).tolist() for order in orders},
    }


def slide_flow(
    inputs: Sequence[Mapping[str, str]], predictions: Sequence[Prediction], scoring: Scoring
) -> dict[str, Any]:
    """Count the slides that were given, excluded and analysed, from the rows of `inputs.csv`."""
    excluded = Counter(row["status"] for row in inputs if row["status"] != OK)
    predicted = [row for row in predictions if row.status == OK]
    keys, scored_slides = set(map(scoring.unit_of, scoring.scored(predicted))), 0
    # Where no slide has a label, none is excluded for the lack of one.
    for row in predicted if any(row.label for row in predicted) else ():
        if row.seen and not scoring.include_seen:
            excluded[f"seen_{row.seen}"] += 1
        elif scoring.unit_of(row) in keys:
            scored_slides += 1
        else:
            excluded["other_class" if _is_foreign(row, scoring.target) else "no_label"] += 1
    return {
        "given": len(inputs),
        "excluded": dict(excluded.most_common()),
        "analysed": len(inputs) - excluded.total(),
        "training_only": sum(row["status"] == OK for row in inputs) - len(predicted),
        "scored": scored_slides,
        "tiles": sum(int(row["tiles"] or 0) for row in inputs),
    }


def _is_foreign(row: Prediction, target: Target) -> bool:
    return bool(row.label) and target.truth(row.label) is None


def _metrics(rows: list[Prediction], target: Target) -> dict[str, Any]:
    patients = len({row.patient for row in rows})
    return {"n": len(rows), "n_patients": patients, **target.estimate(target.metrics, rows)}


def _metrics_by(column: str, rows: list[Prediction], target: Target) -> dict[str, Any]:
    return {name: _metrics(own, target) for name, own in _grouped(column, rows).items()}


def _grouped(column: str, rows: Sequence[Prediction]) -> dict[str, list[Prediction]]:
    groups = defaultdict(list)
    for row in rows:
        if name := getattr(row, column):
            groups[name].append(row)
    return {name: groups[name] for name in sorted(groups, key=natural_order)}


def _across(folds: Mapping[str, Any], target: Target) -> dict[str, Any]:
    """Each metric's mean and standard deviation over the `n` folds in which it is defined."""
    across = {}
    for name in target.metrics:
        values = [own for fold in folds.values() if (own := fold[name]["value"]) is not None]
        across[name] = {
            "mean": statistics.fmean(values) if values else None,
            "sd": statistics.stdev(values) if len(values) > 1 else None,
            "n": len(values),
        }
    return across


def _p_against_chance(rows: list[Prediction], scoring: Scoring) -> float | None:
    if not rows:
        return None
    truth, values = scoring.target.arrays(rows)
    residuals = scoring.target.residuals(truth)
    return p_against_chance(residuals, values, patient_numbers(rows), scoring.cross_validated)


def _flagged(predictions: Sequence[Prediction], scoring: Scoring) -> Iterator[str]:
    fate = (
        "They count in any metrics, which are then too good."
        if scoring.include_seen
        else "They are left out of any metrics, unless you add --include-seen."
    )
    for kind, what in (
        (SEEN_SLIDE, "Slides that the model was trained on"),
        (SEEN_PATIENT, "Slides with the patient_id of a patient who trained the model"),
    ):
        if names := [row.slide_id for row in predictions if row.seen == kind]:
            yield f"{what} ({len(names)}): {some_of(names)}. {fate}"
    if names := [row.slide_id for row in predictions if row.unlike]:
        yield (
            f"Slides that are unlike the training data, as with another stain or organ "
            f"({len(names)}): {some_of(names)}. Their predictions are unreliable."
        )


def _doubts(summary: dict[str, Any], units: list[Prediction], target: Target) -> Iterator[str]:
    if foreign := [f"{row.slide_id} ({row.label})" for row in units if _is_foreign(row, target)]:
        yield (
            "Slides with a label that the model was not trained on are left out of the metrics "
            f"({len(foreign)}): {some_of(foreign)}."
        )
    if not summary["n"]:
        return
    if unlabelled := [row.slide_id for row in units if not row.label]:
        whose = "Slides without a label"
        if summary["level"] == "patient":
            whose = "Slides of patients without one shared label"
        yield f"{whose} are left out of the metrics ({len(unlabelled)}): {some_of(unlabelled)}."
    yield from target.doubts(target.scored(units))
    if target.is_number and (summary["p_against_chance"] or 0) >= LEVEL:
        yield "These predictions are not clearly better than chance, so the maps may mean nothing."
    if summary["n_patients"] < _FEW_PATIENTS:
        yield (
            f"The metrics rest on only {counted(summary['n_patients'], 'patient')}, so their "
            "intervals may be too narrow."
        )
