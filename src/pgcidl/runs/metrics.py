"""The content of `metrics.json`, as far as it is the same for every kind of target."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from pgcidl._names import some_of
from pgcidl.evaluation.intervals import estimate_ratio
from pgcidl.evaluation.predictions import OK, SEEN_PATIENT, SEEN_SLIDE, Prediction
from pgcidl.models.faithfulness import REMOVED, RemovalCurves
from pgcidl.runs.scoring import Scoring
from pgcidl.targets.base import Target

_FEW_PATIENTS = 20


def summarise(predictions: Sequence[Prediction], scoring: Scoring) -> dict[str, Any]:
    """The metrics of all scored slides or patients, and of each fold's and site's."""
    target, rows = scoring.target, scoring.scored(predictions)
    summary = {
        "level": scoring.level,
        **_metrics(rows, target),
        **target.details(rows),
        "folds": _metrics_by("fold", rows, target),
        "sites": _metrics_by("site", rows, target),
        "n_failed": sum(row.status != OK for row in predictions),
        "n_seen": sum(bool(row.seen) for row in predictions),
        "n_unlike": sum(bool(row.unlike) for row in predictions),
    }
    doubts = _doubts(summary, scoring.units(predictions), target)
    return summary | {"warnings": [*_flagged(predictions, scoring), *doubts]}


def faithfulness(slides: Sequence[tuple[str, RemovalCurves]]) -> dict[str, Any]:
    """The mean removal curves and the area between them, from each bag's patient and curves."""
    by_slide = [asdict(curves) for _, curves in slides]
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
    key = (lambda row: row.patient) if scoring.level == "patient" else (lambda row: row.slide_id)
    keys, scored_slides = set(map(key, scoring.scored(predicted))), 0
    # Where no slide has a label, none is excluded for the lack of one.
    for row in predicted if any(row.label for row in predicted) else ():
        if row.seen and not scoring.include_seen:
            excluded[f"seen_{row.seen}"] += 1
        elif key(row) in keys:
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
    groups = defaultdict(list)
    for row in rows:
        if name := getattr(row, column):
            groups[name].append(row)
    # Shorter names first puts fold 2 before fold 10.
    names = sorted(groups, key=lambda name: (len(name) if name.isdigit() else 0, name))
    return {name: _metrics(groups[name], target) for name in names}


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
    if summary["n_patients"] < _FEW_PATIENTS:
        yield (
            f"The metrics rest on only {summary['n_patients']} patients, so their intervals may "
            "be too narrow."
        )
