"""A comparison's rows: each model's scores, and its differences from the first."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from pgcidl import formats
from pgcidl.comparison.specs import ModelSpec
from pgcidl.comparison.tables import REFERENCE, Row
from pgcidl.evaluation.chance import LEVEL
from pgcidl.evaluation.metrics import GRADE_METRICS
from pgcidl.evaluation.paired import Difference, holm, paired_difference
from pgcidl.evaluation.predictions import OK, Prediction, patient_numbers
from pgcidl.runs.folder import Run
from pgcidl.runs.model import ModelFolder
from pgcidl.targets.base import Target

WITHIN_NOISE = "within noise"
_OF_CLASSES = "balanced_accuracy", "average_precision", "auc_micro", *GRADE_METRICS
_OF_MAPS = "dice", "tile_auc", "tumour_on_normal", "faithfulness"
_DIFFERENCE = ("difference", "difference_low", "difference_high", "p", "verdict")


@dataclass(frozen=True)
class ModelRun:
    """One model's finished run, or the cause of its `failure`. `scored` has its scored rows."""

    spec: ModelSpec
    failure: str | None = None
    scored: Sequence[Prediction] = ()
    metrics: Mapping[str, Any] = field(default_factory=dict)
    parameters: int | None = None
    seconds_per_epoch: float | None = None
    epochs: float | None = None

    @property
    def label(self) -> str:
        return self.spec.label

    @classmethod
    def read(cls, spec: ModelSpec) -> "ModelRun":
        run, tuned = Run.read_finished(spec.out), spec.settings.end_to_end
        epochs = [e for fold in run.history.values() for e in fold if e.end_to_end == tuned]
        with torch.device("meta"):
            head = ModelFolder.open(spec.out).card.untrained_classifier()
        return cls(
            spec,
            scored=run.scoring.scored(run.predictions()),
            metrics=run.metrics(),
            parameters=sum(parameter.numel() for parameter in head.parameters()),
            seconds_per_epoch=statistics.median(epoch.seconds or 0 for epoch in epochs),
            epochs=len(epochs) / len(run.history),
        )


def runs_digest(
    runs: Sequence[ModelRun], target: Target, stored: Sequence[Row] | None = None
) -> str:
    """A digest of what the rows take from the runs, or of the same columns of `stored` rows."""
    rows = [_row(run, target) for run in runs]
    columns = [name for name in rows[0] if not name.endswith(_DIFFERENCE)]
    return formats.comparison_digest(rows if stored is None else stored, columns)


def comparison_rows(runs: Sequence[ModelRun], target: Target) -> list[Row]:
    """Each model's row, with its differences from the first model that did not fail."""
    rows = {run.label: _row(run, target) for run in runs}
    reference, *others = (run for run in runs if run.failure is None)
    for name in target.compared:
        rows[reference.label][f"{name}_verdict"] = REFERENCE
        pairs = ((other.label, _difference(name, reference, other, target)) for other in others)
        found = {label: difference for label, difference in pairs if difference}
        corrected = holm([difference.p for difference in found.values()]) if found else []
        for (label, difference), p in zip(found.items(), corrected, strict=True):
            verdict = WITHIN_NOISE if p >= LEVEL else "higher" if difference.value > 0 else "lower"
            values = difference.value, *(difference.ci or (None, None)), p, verdict
            rows[label] |= {f"{name}_{key}": v for key, v in zip(_DIFFERENCE, values, strict=True)}
    columns = max(rows.values(), key=len)  # a model that failed lacks some
    return [{name: row.get(name) for name in columns} for row in rows.values()]


def _row(run: ModelRun, target: Target) -> Row:
    row: Row = {"model": run.spec.name}
    row |= {name: run.metrics.get(name, {}).get("value") for name in target.compared}
    row |= {"encoder": run.spec.encoder, "end_to_end": run.spec.settings.end_to_end}
    row |= {name: run.metrics.get(name) for name in ("level", "n")}
    for name in (*target.compared, *_OF_CLASSES * (not target.is_number), *_OF_MAPS):
        estimate = run.metrics.get(name, {})
        low, high = estimate.get("ci") or (None, None)
        row |= {name: estimate.get("value"), f"{name}_low": low, f"{name}_high": high}
        row |= {f"{name}_{key}": None for key in _DIFFERENCE if name in target.compared}
    if found := run.metrics.get("covariates"):
        low, high = found["added"]["ci"] or (None, None)
        row |= {"added": found["added"]["value"], "added_low": low, "added_high": high}
    if divided := run.metrics.get("n_divided_patients"):
        row["divided_patients"] = divided
    return row | {
        "parameters": run.parameters,
        "seconds_per_epoch": run.seconds_per_epoch,
        "epochs": run.epochs,
        "label": run.label,
        "folder": run.spec.out.name,
        "status": OK if run.failure is None else "failed",
        "message": run.failure or "",
    }


def _difference(
    name: str, reference: ModelRun, other: ModelRun, target: Target
) -> Difference | None:
    """The paired difference in one metric, on the slides that both models scored."""
    theirs = {row.slide_id: row for row in other.scored}
    ours = [row for row in reference.scored if row.slide_id in theirs]
    truth, first = target.arrays_for(name, ours)
    _, second = target.arrays_for(name, [theirs[row.slide_id] for row in ours])
    return paired_difference(target.metrics[name], truth, first, second, patient_numbers(ours))
