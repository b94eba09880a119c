"""A comparison's rows: each model's scores, and its differences from the first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pgcidl.evaluation.metrics import GRADE_METRICS, METRICS
from pgcidl.evaluation.paired import Difference, holm, paired_difference
from pgcidl.evaluation.predictions import OK, Prediction
from pgcidl.evaluation.summary import as_arrays, patient_numbers, scored

FORMAT = 1
COMPARISON_FILE = "comparison.json"
COMPARED = ("accuracy", "weighted_f1", "auc")
LEVEL = 0.05
REFERENCE, WITHIN_NOISE = "reference", "within noise"
_LISTED = (
    *("balanced_accuracy", "average_precision", "auc_micro", *GRADE_METRICS),
    *("dice", "tile_auc", "tumour_on_normal", "faithfulness"),
)
_DIFFERENCE = ("difference", "difference_low", "difference_high", "p", "verdict")

Row = dict[str, Any]


@dataclass(frozen=True)
class Contender:
    """One model on one encoder. `metrics` is its `metrics.json`, and `folder` its run's name."""

    label: str
    model: str
    encoder: str
    end_to_end: bool
    folder: str
    failure: str | None = None
    predictions: Sequence[Prediction] = ()
    metrics: Mapping[str, Any] = field(default_factory=dict)
    parameters: int | None = None
    seconds_per_epoch: float | None = None
    epochs: float | None = None


def comparison_rows(contenders: Sequence[Contender], classes: list[str]) -> list[Row]:
    """The reference is the first model that did not fail."""
    rows = {contender.label: _row(contender) for contender in contenders}
    reference, *others = (contender for contender in contenders if contender.failure is None)
    for name in COMPARED:
        rows[reference.label][f"{name}_verdict"] = REFERENCE
        pairs = ((other.label, _difference(name, reference, other, classes)) for other in others)
        found = {label: difference for label, difference in pairs if difference}
        corrected = holm([difference.p for difference in found.values()]) if found else []
        for (label, difference), p in zip(found.items(), corrected, strict=True):
            verdict = WITHIN_NOISE if p >= LEVEL else "higher" if difference.value > 0 else "lower"
            values = difference.value, *(difference.ci or (None, None)), p, verdict
            rows[label] |= {f"{name}_{key}": v for key, v in zip(_DIFFERENCE, values, strict=True)}
    return list(rows.values())


def _row(contender: Contender) -> Row:
    row: Row = {"model": contender.model}
    row |= {name: contender.metrics.get(name, {}).get("value") for name in COMPARED}
    row |= {"encoder": contender.encoder, "end_to_end": contender.end_to_end}
    row |= {name: contender.metrics.get(name) for name in ("level", "n")}
    for name in (*COMPARED, *_LISTED):
        estimate = contender.metrics.get(name, {})
        low, high = estimate.get("ci") or (None, None)
        row |= {name: estimate.get("value"), f"{name}_low": low, f"{name}_high": high}
        row |= {f"{name}_{key}": None for key in _DIFFERENCE if name in COMPARED}
    return row | {
        "parameters": contender.parameters,
        "seconds_per_epoch": contender.seconds_per_epoch,
        "epochs": contender.epochs,
        "label": contender.label,
        "folder": contender.folder,
        "status": OK if contender.failure is None else "failed",
        "message": contender.failure or "",
    }


def _difference(
    name: str, reference: Contender, other: Contender, classes: list[str]
) -> Difference | None:
    """On the slides that both scored."""
    theirs = {row.slide_id: row for row in scored(other.predictions, classes)}
    ours = [row for row in scored(reference.predictions, classes) if row.slide_id in theirs]
    truth, first = as_arrays(ours, classes)
    _, second = as_arrays([theirs[row.slide_id] for row in ours], classes)
    return paired_difference(METRICS[name], truth, first, second, patient_numbers(ours))
