"""The content of `metrics.json`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from pgcidl._names import some_of
from pgcidl.dataset.fingerprints import SEEN_PATIENT, SEEN_SLIDE
from pgcidl.evaluation.intervals import estimate, estimate_ratio
from pgcidl.evaluation.metrics import CLASS_METRICS, GRADE_METRICS, METRICS, Indices, Metric, Values
from pgcidl.evaluation.predictions import OK, Prediction
from pgcidl.evaluation.units import Scoring
from pgcidl.models.faithfulness import REMOVED, RemovalCurves

FORMAT = 1
METRICS_FILE = "metrics.json"
_FEW_PATIENTS = 20


def summarise(predictions: Sequence[Prediction], scoring: Scoring) -> dict[str, Any]:
    """Metrics of the slides or patients that have a prediction, and a label among the classes."""
    classes, units = scoring.classes, scoring.units(predictions)
    rows = scored(units, classes)
    truth, probabilities = as_arrays(rows, classes)
    confusion = np.zeros((len(classes), len(classes)), int)
    np.add.at(confusion, (truth, probabilities.argmax(1)), 1)
    summary = {
        "level": scoring.level,
        **_block(rows, scoring),
        "classes": classes,
        **{
            f"{key}_by_class": _estimates({c: of(n) for n, c in enumerate(classes)}, rows, classes)
            for key, of in CLASS_METRICS.items()
        },
        "confusion": confusion.tolist(),
        "conformal": _conformal(rows),
        "threshold": _threshold(rows, classes),
        "folds": _blocks_by("fold", rows, scoring),
        "sites": _blocks_by("site", rows, scoring),
        "n_failed": sum(row.status != OK for row in predictions),
        "n_seen": sum(bool(row.seen) for row in predictions),
        "n_unlike": sum(bool(row.unlike) for row in predictions),
    }
    warnings = [*_flags(predictions, scoring), *_warnings(summary, units, rows, classes)]
    return summary | {"warnings": warnings}


def faithfulness(slides: Sequence[tuple[str, RemovalCurves]]) -> dict[str, Any]:
    """The mean area between the removal curves, and the mean curves. It needs no labels."""
    by_slide = [asdict(curves) for _, curves in slides]
    orders = by_slide[0] if by_slide else {}
    return {
        **estimate_ratio([(patient, curves.area, 1) for patient, curves in slides]),
        "n": len(slides),
        "removed": REMOVED.round(2).tolist(),
        **{order: np.mean([s[order] for s in by_slide], axis=0).tolist() for order in orders},
    }


def scored(predictions: Sequence[Prediction], classes: list[str]) -> list[Prediction]:
    return [row for row in predictions if row.status == OK and row.label in classes]


def as_arrays(rows: Sequence[Prediction], classes: list[str]) -> tuple[Indices, Values]:
    """True class indices (N,), and probabilities (N, C)."""
    truth = np.array([classes.index(row.label) for row in rows], np.int64)
    return truth, np.array([row.probabilities for row in rows]).reshape(len(rows), len(classes))


def patient_numbers(rows: Sequence[Prediction]) -> Indices:
    return np.unique([row.patient for row in rows], return_inverse=True)[1].astype(np.int64)


def _estimates(
    metrics: Mapping[str, Metric], rows: list[Prediction], classes: list[str]
) -> dict[str, Any]:
    return estimate(metrics, *as_arrays(rows, classes), patient_numbers(rows))


def _block(rows: list[Prediction], scoring: Scoring) -> dict[str, Any]:
    patients = len(set(patient_numbers(rows).tolist()))
    metrics = METRICS | (GRADE_METRICS if scoring.ordinal else {})
    return {"n": len(rows), "n_patients": patients, **_estimates(metrics, rows, scoring.classes)}


def _blocks_by(column: str, rows: list[Prediction], scoring: Scoring) -> dict[str, Any]:
    groups = defaultdict(list)
    for row in rows:
        if name := getattr(row, column):
            groups[name].append(row)
    # Shorter names first puts fold 2 before fold 10.
    names = sorted(groups, key=lambda name: (len(name) if name.isdigit() else 0, name))
    return {name: _block(groups[name], scoring) for name in names}


def _conformal(rows: list[Prediction]) -> dict[str, Any]:
    rows = [row for row in rows if row.class_set]
    return {
        "n": len(rows),
        "coverage": estimate_ratio([(row.patient, row.label in row.class_set, 1) for row in rows]),
        "uncertain": estimate_ratio([(row.patient, row.is_uncertain, 1) for row in rows]),
    }


def _threshold(rows: list[Prediction], classes: list[str]) -> dict[str, Any] | None:
    """The share of each class's slides that the threshold calls rightly."""
    rows = [row for row in rows if row.threshold_call]
    recall = {
        name: estimate_ratio(
            [(r.patient, r.threshold_call == name, 1) for r in rows if r.label == name]
        )
        for name in classes
    }
    return {"n": len(rows), "recall": recall} if rows else None


def _flags(predictions: Sequence[Prediction], scoring: Scoring) -> Iterator[str]:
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


def _warnings(
    summary: dict[str, Any],
    predicted: Sequence[Prediction],
    rows: list[Prediction],
    classes: list[str],
) -> list[str]:
    warnings = []
    if foreign := [row for row in predicted if row.label and row.label not in classes]:
        warnings.append(
            f"Slides with a label that the model was not trained on are left out of the metrics "
            f"({len(foreign)}): {some_of(f'{row.slide_id} ({row.label})' for row in foreign)}."
        )
    if not rows:
        return warnings
    if unlabelled := [row.slide_id for row in predicted if not row.label]:
        whose = "Slides without a label"
        if summary["level"] == "patient":
            whose = "Slides of patients without one shared label"
        warnings.append(
            f"{whose} are left out of the metrics ({len(unlabelled)}): {some_of(unlabelled)}."
        )
    if absent := [name for name in classes if all(row.label != name for row in rows)]:
        warnings.append(f"No scored slide is {some_of(absent)}, so the AUC is undefined.")
    if summary["n_patients"] < _FEW_PATIENTS:
        warnings.append(
            f"The metrics rest on only {summary['n_patients']} patients, so their intervals may "
            "be too narrow."
        )
    if any((ci := summary[name]["ci"]) and ci[0] == ci[1] for name in ("auc", "accuracy")):
        warnings.append(
            "An interval of zero width means that resampling these slides never changed the "
            "score. It does not mean that new slides would score the same."
        )
    return warnings
