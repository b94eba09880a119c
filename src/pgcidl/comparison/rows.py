"""A comparison's rows: each model's scores, and its differences from the first."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from pgcidl.comparison.specs import ModelSpec
from pgcidl.comparison.tables import REFERENCE, Row, estimate_cells
from pgcidl.evaluation.chance import LEVEL
from pgcidl.evaluation.comparing import Difference, holm, paired_difference
from pgcidl.evaluation.intervals import Estimate
from pgcidl.evaluation.scores import Scores, numbered
from pgcidl.formats import Record
from pgcidl.reporting.story import Story
from pgcidl.results.answers import OK, Prediction
from pgcidl.runs.model import ModelFolder

WITHIN_NOISE = "within noise"
_OF_MAPS = "dice", "tile_auc", "tumour_on_normal", "faithfulness"
_DIFFERENCE = ("difference", "difference_low", "difference_high", "p", "verdict")


@dataclass(frozen=True)
class ScoredRun:
    """A finished run under the name that it is compared by. `scored` has its scored rows."""

    label: str
    story: Story
    scored: Sequence[Prediction]

    @property
    def main_score(self) -> Estimate:
        return self.story.metrics[self.story.run.target.scores.main]


@dataclass(frozen=True)
class ModelRun(ScoredRun):
    """The run of one of a comparison's own models, with what it cost."""

    spec: ModelSpec
    parameters: int
    seconds_per_epoch: float
    epochs: float

    @classmethod
    def read(cls, spec: ModelSpec) -> "ModelRun":
        story = Story.open(spec.out)
        history = story.run.history
        epochs = [
            e for fold in history.values() for e in fold if e.end_to_end == spec.is_end_to_end
        ]
        model = spec.settings.model
        # A user's module is run when it is built, so it needs real weights.
        with torch.device("cpu" if callable(model) else "meta"):
            head = ModelFolder.open(spec.out).given(model).card.untrained_classifier()
        return cls(
            spec.label,
            story,
            story.scored_rows(),
            spec,
            parameters=sum(parameter.numel() for parameter in head.parameters()),
            seconds_per_epoch=statistics.median(epoch.seconds or 0 for epoch in epochs),
            epochs=len(epochs) / len(history),
        )


def model_rows(
    specs: Sequence[ModelSpec], runs: Sequence[ModelRun], failed: Mapping[str, str], scores: Scores
) -> list[Row]:
    """What each model's row takes from its own run."""
    by_label = {run.label: run for run in runs}
    rows = []
    for spec in specs:
        run = by_label.get(spec.label)
        metrics = run.story.metrics if run else {}
        row: Row = {"model": spec.name} | dict.fromkeys(scores.compared)
        row |= {"encoder": spec.encoder, "end_to_end": spec.is_end_to_end}
        row |= score_cells(metrics, scores, _OF_MAPS)
        if covariates := metrics.get("covariates"):
            row |= estimate_cells("added", covariates["added"])
        for name in ("parameters", "seconds_per_epoch", "epochs"):
            row[name] = getattr(run, name, None)
        row |= {"label": spec.label, "folder": spec.out.name, "status": OK if run else "failed"}
        rows.append(row | {"message": failed.get(spec.label, "")})
    return with_same_columns(rows)


def with_same_columns(rows: Sequence[Row]) -> list[Row]:
    """The rows with the columns of the longest. A model that failed lacks some."""
    columns = max(rows, key=len)
    return [{name: row.get(name) for name in columns} for row in rows]


def score_cells(metrics: Record, scores: Scores, further: Sequence[str] = ()) -> Row:
    """A row's counts and scores, with empty cells for its differences."""
    row = {name: metrics.get(name) for name in ("level", "n", "n_patients")}
    for name in dict.fromkeys([*scores.compared, *scores.metrics, *further]):
        row |= estimate_cells(name, metrics.get(name))
        row |= {f"{name}_{key}": None for key in _DIFFERENCE if name in scores.compared}
    if within := metrics.get("within_sites"):
        row |= estimate_cells("within_sites", within[scores.main])
    if divided := metrics.get("n_divided_patients"):
        row["divided_patients"] = divided
    return row


def are_same_runs(rows: Sequence[Row], stored: Sequence[Row]) -> bool:
    """Whether a stored comparison's rows, in the columns that they have, are from the same runs."""
    return len(rows) == len(stored) and all(
        row[name] == earlier[name]
        for row, earlier in zip(rows, stored, strict=True)
        for name in row.keys() & earlier.keys()
        if not name.endswith(_DIFFERENCE)
    )


def differences(runs: Sequence[ScoredRun], scores: Scores) -> dict[str, Row]:
    """Each model's cells for its differences from the first, by its label."""
    reference, *others = runs
    cells: dict[str, Row] = {run.label: {} for run in runs}
    for name in scores.compared:
        cells[reference.label][f"{name}_verdict"] = REFERENCE
        tried = {other.label: _difference(name, reference, other, scores) for other in others}
        found = {label: difference for label, difference in tried.items() if difference}
        corrected = holm([difference.p for difference in found.values()]) if found else []
        for (label, difference), p in zip(found.items(), corrected, strict=True):
            direction = "higher" if difference.value > 0 else "lower"
            verdict = direction if p < LEVEL else WITHIN_NOISE
            values = difference.value, *(difference.ci or (None, None)), p, verdict
            cells[label] |= {f"{name}_{key}": v for key, v in zip(_DIFFERENCE, values, strict=True)}
    return cells


def _difference(
    name: str, reference: ScoredRun, other: ScoredRun, scores: Scores
) -> Difference | None:
    """The paired difference in one metric, on the slides that both models scored."""
    metric = scores.metrics[name]
    theirs = {row.slide_id: row for row in other.scored}
    ours = [row for row in reference.scored if row.slide_id in theirs]
    truth, first = scores.arrays(ours, metric.of_calls)
    _, second = scores.arrays([theirs[row.slide_id] for row in ours], metric.of_calls)
    patients = numbered(ours, "patient")
    cross_validated = any(run.story.scoring.cross_validated for run in (reference, other))
    return paired_difference(metric.statistic, truth, first, second, patients, cross_validated)
