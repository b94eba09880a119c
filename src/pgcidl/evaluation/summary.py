"""The content of `metrics.json`, as far as it is the same for every kind of target."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from pgcidl._names import natural_order
from pgcidl.evaluation.calibration_line import calibration_line
from pgcidl.evaluation.chance import p_against_chance, reconcile
from pgcidl.evaluation.intervals import Values, estimate, estimate_gap, estimate_ratio
from pgcidl.evaluation.operating import chosen_points, positive_index
from pgcidl.evaluation.scores import Scores, Scoring, numbered
from pgcidl.evaluation.subgroups import Groups, divide, group_test, samples_of, why_too_small
from pgcidl.models.maps import REMOVED
from pgcidl.results.answers import OK, Prediction, grouped
from pgcidl.results.slide import Factor, SlideResult


@dataclass(frozen=True)
class LabelSource:
    """The table that is scored against. It has a `name` unless it is the run's own.

    `relabelled` has the slides whose label it changes. `divided` has its patients who are on two
    sides of a split, and with `lacks_patients` there may be more.
    """

    name: str | None = None
    relabelled: tuple[str, ...] = ()
    divided: tuple[str, ...] = ()
    lacks_patients: bool = False


@dataclass(frozen=True, kw_only=True)
class Predicted:
    """A run's predictions, with all else that scoring them needs.

    `inputs` has the rows of `inputs.csv`. Where folds may test the same slide, `by_fold` has a row
    for each of them and each slide. `covariates` has each slide's values (2, outputs) from the
    `covariate_columns`: alone, and with the slides. The rest is as in the model's record.
    """

    scoring: Scoring
    source: LabelSource
    rows: Sequence[Prediction]
    slides: Mapping[str, SlideResult]
    inputs: Sequence[Mapping[str, str]]
    by_fold: Sequence[Prediction]
    covariates: Mapping[str, Values]
    covariate_columns: Sequence[str]
    has_patient_bags: bool
    normal_class: str | None
    false_alarms: float | None
    map_follows_answer: bool
    has_map: bool = True

    @cached_property
    def learnt(self) -> set[str]:
        """The slides that this very run trained on, in any fold."""
        return {row["slide_id"] for row in self.inputs if "train" in row["used_for"]}

    def tumours(self) -> list[tuple[Prediction, Factor]]:
        """Each held-out slide with the first factor of its map, if it has factors."""
        found = []
        for row in replace(self.scoring, level="slide").units(self.rows):
            if factors := self.slides[row.slide_id].factors:
                found.append((row, next(iter(factors.values()))))
        return found


def summarise(predicted: Predicted) -> dict[str, Any]:
    """The metrics of all scored slides or patients, and of each fold's and site's."""
    scoring = predicted.scoring
    scores = scoring.scores
    rows = scoring.scored(predicted.rows)
    tested_apart = []
    for fold_rows in grouped(predicted.by_fold, "fold").values():
        tested_apart += scoring.scored(fold_rows)
    folds = _metrics_by("fold", tested_apart or rows, scores)
    return {
        "level": scoring.level,
        "table": predicted.source.name,
        "include_seen": scoring.include_seen,
        **_all_scores(predicted, rows),
        "folds": folds,
        "across_folds": _across(folds, scores) if len(folds) > 1 else None,
        "sites": _metrics_by("site", rows, scores),
        "n_failed": sum(row.status != OK for row in predicted.rows),
        "n_seen": sum(bool(row.seen) for row in predicted.rows),
        "n_unlike": sum(bool(row.unlike) for row in predicted.rows),
        "n_divided_patients": len(predicted.source.divided),
        "covariates": _added_to_covariates(predicted, rows),
        "flow": _slide_flow(predicted, rows),
        "faithfulness": _faithfulness(predicted),
        "slides_with_tumour": _slides_with_tumour(predicted),
    }


def summarise_groups(predicted: Predicted, groups: Groups) -> dict[str, Any]:
    """The scores of each column's groups, and the test of whether their main scores differ."""
    scores = predicted.scoring.scores
    by_column = {}
    tests = {}
    for column, members in groups.items():
        division = divide(members, predicted.rows, predicted.scoring)
        blocks = {}
        tested = {}
        for name, sample in samples_of(division.rows, scores).items():
            block = _all_scores(predicted, division.rows[name])
            block["too_small"] = why_too_small(sample, scores)
            blocks[name] = block
            if not (block["too_small"] or block["undefined"]):
                tested[name] = sample
        test = group_test(list(tested.values()), scores)
        by_column[column] = blocks
        tests[column] = {
            "metric": scores.main,
            "p": test.p if test else None,
            "difference": test.difference if test else None,
            "tested": list(tested) if test else [],
            "n_missing": division.n_missing,
            "n_mixed": division.n_mixed,
        }
    return {"groups": by_column, "group_tests": tests}


def main_scores(rows: list[Prediction], scoring: Scoring) -> dict[str, Any]:
    """The metrics of some scored rows, their test against chance, and the score within sites."""
    scores = scoring.scores
    found = _metrics(rows, scores)
    p = _p_against_chance(rows, scoring)
    found[scores.main], found["p_against_chance"] = reconcile(found[scores.main], p, scores.chance)
    return found | {"within_sites": _within_sites(rows, scores)}


def _all_scores(predicted: Predicted, rows: list[Prediction]) -> dict[str, Any]:
    """The entries that the whole cohort and each of its groups have alike."""
    scoring = predicted.scoring
    scores = scoring.scores
    found = main_scores(rows, scoring) | scores.details(rows, scoring.cross_validated)
    if not rows:
        return found
    positive = positive_index(scores, predicted.normal_class)
    if positive is not None:
        name = found["classes"][positive]
        found["operating_points"] = chosen_points(rows, predicted.slides, name)
    return found | calibration_line(rows, scoring, positive)


def _metrics(rows: list[Prediction], scores: Scores) -> dict[str, Any]:
    estimates = scores.estimate(rows)
    is_undefined = rows and estimates[scores.main]["value"] is None
    return {
        "n": len(rows),
        "n_patients": len({row.patient for row in rows}),
        **estimates,
        "undefined": scores.why_undefined(rows) if is_undefined else None,
    }


def _metrics_by(
    column: Literal["fold", "site"], rows: list[Prediction], scores: Scores
) -> dict[str, Any]:
    groups = grouped(rows, column)
    return {name: _metrics(groups[name], scores) for name in sorted(groups, key=natural_order)}


def _across(folds: Mapping[str, Any], scores: Scores) -> dict[str, Any]:
    """Each metric's mean and standard deviation over the `n` folds in which it is defined."""
    across = {}
    for name in scores.metrics:
        values = [fold[name]["value"] for fold in folds.values() if fold[name]["value"] is not None]
        across[name] = {
            "mean": statistics.fmean(values) if values else None,
            "sd": statistics.stdev(values) if len(values) > 1 else None,
            "n": len(values),
        }
    return across


def _p_against_chance(rows: list[Prediction], scoring: Scoring) -> float | None:
    if not rows:
        return None
    truth, values = scoring.scores.arrays(rows)
    residuals = scoring.scores.residuals(truth)
    return p_against_chance(residuals, values, numbered(rows, "patient"), scoring.cross_validated)


def _within_sites(rows: list[Prediction], scores: Scores) -> dict[str, Any] | None:
    """The main metric with no credit for telling the sites apart, if there are several."""
    rows = [row for row in rows if row.site]
    count = len({row.site for row in rows})
    if count < 2:
        return None
    statistic = scores.within(numbered(rows, "site"))
    found = estimate({scores.main: statistic}, *scores.arrays(rows), numbered(rows, "patient"))
    return {"n": len(rows), "n_sites": count, **found}


def _added_to_covariates(predicted: Predicted, rows: list[Prediction]) -> dict[str, Any] | None:
    """The main metric of the covariates, the slides and both, and what the slides have `added`."""
    if not (predicted.covariates and rows):
        return None
    scoring = predicted.scoring
    by_unit = defaultdict(list)
    for row in predicted.rows:
        if row.answer:
            by_unit[scoring.unit_of(row)].append(predicted.covariates[row.slide_id])
    means = np.array([np.mean(by_unit[scoring.unit_of(row)], axis=0) for row in rows])
    # A mean of equal values must not break a tie by its rounding.
    alone, together = means.round(12).swapaxes(0, 1)
    truth, slides = scoring.scores.arrays(rows)
    patients = numbered(rows, "patient")
    main = scoring.scores.main
    statistic = scoring.scores.metrics[main].statistic
    found: dict[str, Any] = {"columns": predicted.covariate_columns, "metric": main}
    sources = {"covariates_alone": alone, "slides_alone": slides, "together": together}
    for name, values in sources.items():
        found |= estimate({name: statistic}, truth, values, patients)
    return found | {"added": estimate_gap(statistic, truth, alone, together, patients)}


def _slide_flow(predicted: Predicted, scored: list[Prediction]) -> dict[str, Any]:
    """Count the slides that were given, excluded and analysed."""
    scoring = predicted.scoring
    inputs = predicted.inputs
    excluded = Counter(row["status"] for row in inputs if row["status"] != OK)
    answered = [row for row in predicted.rows if row.status == OK]
    if not scoring.include_seen:
        answered = [row for row in answered if not (row.seen and row.slide_id in predicted.learnt)]
    units = set(map(scoring.unit_of, scored))
    scored_slides = 0
    # A slide that was predicted was analysed, even if it has no label to be scored against.
    for row in answered if any(row.label for row in answered) else ():
        if row.seen and not scoring.include_seen:
            excluded[f"seen_{row.seen}"] += 1
        elif scoring.unit_of(row) in units:
            scored_slides += 1
        elif row.label and row.truth is None:
            excluded["other_class"] += 1
    return {
        "given": len(inputs),
        "excluded": dict(excluded.most_common()),
        "analysed": len(inputs) - excluded.total(),
        "training_only": sum(row["status"] == OK for row in inputs) - len(answered),
        "scored": scored_slides,
        "tiles": sum(int(row["tiles"] or 0) for row in inputs),
    }


def _faithfulness(predicted: Predicted) -> dict[str, Any]:
    """The bags' mean removal curves, and the area between them."""
    curves = {}
    for row in predicted.rows:
        slide = predicted.slides[row.slide_id] if row.answer else None
        if slide and slide.removal_curves:
            curves[slide.bag] = row.patient, slide.removal_curves
    by_bag = [vars(found) for _, found in curves.values()]
    orders = by_bag[0] if by_bag else {}
    return {
        **estimate_ratio([(patient, found.area, 1) for patient, found in curves.values()]),
        "n": len(curves),
        "removed": REMOVED.round(2).tolist(),
        **{order: np.mean([bag[order] for bag in by_bag], axis=0).tolist() for order in orders},
    }


def _slides_with_tumour(predicted: Predicted) -> dict[str, Any] | None:
    """How many of the normal slides, and of the others, have any tumour on their map."""
    shown: dict[str, list[bool]] = {"normal": [], "lesion": []}
    for row, tumour in predicted.tumours():
        if predicted.normal_class and row.truth is not None:
            shown["normal" if row.label == predicted.normal_class else "lesion"].append(
                tumour.tiles > 0
            )
    if not any(shown.values()):
        return None
    return {
        kind: {"n": len(red), "count": sum(red), "value": sum(red) / len(red) if red else None}
        for kind, red in shown.items()
    }
