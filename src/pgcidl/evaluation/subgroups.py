"""The subgroups of `--by`: which rows each has, and whether the main score differs between them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import fdtrc, stdtrit

from pgcidl._names import counted
from pgcidl.evaluation.chance import LEVEL
from pgcidl.evaluation.classification import ClassScores
from pgcidl.evaluation.intervals import RESAMPLES, Estimate, Indices, Values
from pgcidl.evaluation.scores import Scores, Scoring, numbered
from pgcidl.evaluation.survival import SurvivalScores
from pgcidl.results.answers import Prediction, grouped

# One column's groups in their order, each with its slides. Those without a value are under "".
Members = Mapping[str, Sequence[str]]
Groups = Mapping[str, Members]  # by column

FEWEST_PATIENTS = 10
FEWEST_OF_A_KIND = 3  # patients of each class, or with an event
# On the variance. Users try many columns, and cross-validation ties the groups together a little.
VARIANCE_MARGIN = 1.25
_LEFT_OUT_AT_ONCE = 100


class Division(NamedTuple):
    """The scored rows of each group. The others have no value, or slides of several groups."""

    rows: dict[str, list[Prediction]]
    n_missing: int
    n_mixed: int


class GroupTest(NamedTuple):
    """The p of equal scores. Of two groups, `difference` is the second's score less the first's."""

    p: float
    difference: Estimate | None


@dataclass(frozen=True)
class Sample:
    """One group's rows as a statistic takes them. All groups number their `patients` alike."""

    truth: NDArray[Any]
    values: Values
    patients: Indices


def divide(members: Members, predictions: Sequence[Prediction], scoring: Scoring) -> Division:
    """Where patients are scored, each is in the one group that their slides name."""
    group_of = {slide_id: name for name, slides in members.items() for slide_id in slides}
    slides_of = grouped(replace(scoring, level="slide").units(predictions), "patient")
    rows: dict[str, list[Prediction]] = {name: [] for name in members}
    missing = 0
    mixed = 0
    for row in scoring.scored(predictions):
        slides = slides_of[row.patient] if scoring.level == "patient" else [row]
        names = {group_of.get(slide.slide_id, "") for slide in slides} - {""}
        if not names:
            missing += 1
        elif len(names) > 1:
            mixed += 1
        else:
            rows[names.pop()].append(row)
    return Division({name: found for name, found in rows.items() if found}, missing, mixed)


def samples_of(groups: Mapping[str, Sequence[Prediction]], scores: Scores) -> dict[str, Sample]:
    patients = numbered([row for rows in groups.values() for row in rows], "patient")
    samples = {}
    start = 0
    for name, rows in groups.items():
        samples[name] = Sample(*scores.arrays(rows), patients[start : start + len(rows)])
        start += len(rows)
    return samples


def why_too_small(sample: Sample, scores: Scores) -> str | None:
    """What the group lacks for the test, if anything."""
    count = len(np.unique(sample.patients))
    if count < FEWEST_PATIENTS:
        return f"only {counted(count, 'patient')}"
    for kind, patients in _patients_by_kind(sample, scores).items():
        count = len(np.unique(patients))
        if count < FEWEST_OF_A_KIND:
            return f"only {counted(count, 'patient')} {kind}" if count else f"no patient {kind}"
    return None


def group_test(samples: Sequence[Sample], scores: Scores) -> GroupTest | None:
    """Wald's F test of equal main scores, with their covariance by a jackknife over patients.

    A patient is left out of all groups at once, which allows for those who are in several.
    """
    if len(samples) < 2:
        return None
    values, influences = zip(*(_jackknife(sample, scores) for sample in samples), strict=True)
    covariance = np.array(influences) @ np.array(influences).T
    sizes = np.array([_effective_sizes(sample, scores) for sample in samples])
    np.fill_diagonal(covariance, _at_least_pooled(covariance.diagonal(), sizes))
    contrasts = np.diff(np.eye(len(samples)), axis=0)
    gaps = contrasts @ values
    gap_covariance = VARIANCE_MARGIN * contrasts @ covariance @ contrasts.T
    statistic = gaps @ np.linalg.pinv(gap_covariance) @ gaps / len(gaps)
    freedom = max(1, (sizes.min(1) - 1).sum())
    p = float(fdtrc(len(gaps), freedom, max(statistic, 0)))
    if len(gaps) > 1:
        return GroupTest(p, None)
    gap = float(gaps[0])
    reach = float(stdtrit(freedom, 1 - LEVEL / 2) * np.sqrt(gap_covariance[0, 0].clip(0)))
    return GroupTest(p, Estimate(value=gap, ci=[gap - reach, gap + reach]))


def _jackknife(sample: Sample, scores: Scores) -> tuple[float, Values]:
    """The main score, and each patient's part in its error. Very many patients share places."""
    statistic = scores.metrics[scores.main].statistic
    places = sample.patients % RESAMPLES
    taken = np.unique(places)
    left_out = []
    for batch in np.array_split(taken, math.ceil(len(taken) / _LEFT_OUT_AT_ONCE)):
        counts = (places[:, None] != batch).astype(np.float64).T
        left_out.append(statistic(counts, sample.truth, sample.values))
    value = float(statistic(np.ones((1, len(places))), sample.truth, sample.values)[0])
    without = np.nan_to_num(np.concatenate(left_out), nan=scores.chance)
    influences = np.zeros(RESAMPLES)
    influences[taken] = (without.mean() - without) * np.sqrt(1 - 1 / len(taken))
    return value, influences


def _at_least_pooled(variances: Values, sizes: Values) -> Values:
    """Give each group at least the variance that all groups suggest for one of its sizes.

    A few patients who happen to be easy give a high score that seems to have no error.
    """
    information = 1 / (1 / sizes).sum(1)
    pooled = np.average(variances * information, weights=information) / information
    # Even where every score is perfect, a fraction of one patient could have gone the other way.
    return np.max([variances, pooled, (4 * information) ** -2], axis=0)


def _effective_sizes(sample: Sample, scores: Scores) -> list[float]:
    """Kish's number of patients of each kind: fewer where some have many more slides."""
    sizes = []
    for patients in _patients_by_kind(sample, scores).values():
        slides = np.bincount(patients)
        sizes.append(slides.sum() ** 2 / (slides @ slides))
    return sizes


def _patients_by_kind(sample: Sample, scores: Scores) -> dict[str, Indices]:
    """The patient of each row, for each kind of row whose number limits the score's precision."""
    if isinstance(scores, ClassScores):
        return {
            f"labelled {name}": sample.patients[sample.truth == index]
            for index, name in enumerate(scores.classes)
        }
    if isinstance(scores, SurvivalScores):
        return {"with an event": sample.patients[sample.truth[:, 1] > 0]}
    return {"": sample.patients}
