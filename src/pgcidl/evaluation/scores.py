"""What the scores of every kind of target share: which rows they count, and how sites enter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from pgcidl._notices import Notice
from pgcidl.evaluation.intervals import (
    Estimate,
    Indices,
    Statistic,
    Values,
    estimate,
    exact_if_perfect,
    sums_by,
    widen_near_perfect,
)
from pgcidl.results.answers import Answer, Prediction, grouped
from pgcidl.settings import Level

T = TypeVar("T")
_FOLDS = 5
_SHUFFLES = 399


@dataclass(frozen=True)
class Metric:
    """One score. `metrics.json` has it for the whole, and for each fold and site.

    One that `is_headline` is also in the console, the report, the model card and the tables of
    several runs. One that is `of_calls` scores the predicted class, which an operating point may
    have moved from the likeliest. One that `is_share` lies from 0 to 1, and has an exact interval
    at either end.
    """

    title: str
    statistic: Statistic
    meaning: str = ""
    is_headline: bool = True
    of_calls: bool = False
    is_share: bool = False


class Scores(ABC):
    """How one kind of target is scored. Its methods take rows that have a truth and an answer.

    The `main` metric has the value `chance` for a useless model. Two models are tested against
    each other on those that are `compared`. `patient_rule` says in words what `joined_answer` does.
    """

    metrics: ClassVar[Mapping[str, Metric]]
    main: ClassVar[str]
    compared: ClassVar[tuple[str, ...]]
    chance: ClassVar[float] = 0.5

    @property
    def headlines(self) -> dict[str, str]:
        return {name: metric.title for name, metric in self.metrics.items() if metric.is_headline}

    @property
    def main_title(self) -> str:
        return self.metrics[self.main].title

    def arrays(
        self, rows: Sequence[Prediction], of_calls: bool = False
    ) -> tuple[NDArray[Any], Values]:
        """The truths (N,) and the calibrated values (N, outputs), as a statistic takes them."""
        return np.array([row.truth for row in rows]), np.array([row.values for row in rows])

    def estimate(
        self, rows: Sequence[Prediction], names: Sequence[str] = ()
    ) -> dict[str, Estimate]:
        """The metrics of these `names`, or else all."""
        metrics = {name: self.metrics[name] for name in names or self.metrics}
        patients = numbered(rows, "patient")
        found: dict[str, Estimate] = {}
        for of_calls in {metric.of_calls for metric in metrics.values()}:
            alike = {n: m.statistic for n, m in metrics.items() if m.of_calls == of_calls}
            found |= estimate(alike, *self.arrays(rows, of_calls), patients)
        for name, metric in metrics.items():
            if metric.is_share:
                exact = exact_if_perfect(found[name], self.trials(name, rows))
                found[name] = widen_near_perfect(exact, len(set(patients)))
        return {name: found[name] for name in metrics}

    def trials(self, name: str, rows: Sequence[Prediction]) -> int:
        """The number of independent trials that a perfect score in this metric rests on."""
        return len({row.patient for row in rows})

    @abstractmethod
    def residuals(self, truth: NDArray[Any]) -> Values:
        """How far each truth lies above what all of them would lead one to expect: (N, outputs)."""

    @abstractmethod
    def within(self, sites: Indices) -> Statistic:
        """The main metric among the rows of the same site, pooled over the sites."""

    @abstractmethod
    def why_undefined(self, rows: Sequence[Prediction]) -> str:
        """What these rows lack, given that their main metric is undefined."""

    def details(self, rows: Sequence[Prediction], cross_validated: bool) -> dict[str, Any]:
        """This kind's further entries of `metrics.json`."""
        return {}

    def notices(self, rows: Sequence[Prediction]) -> Iterator[Notice]:
        yield from ()

    @abstractmethod
    def joined_answer(self, answers: Sequence[Any]) -> Answer:
        """A patient's answer, from those of the slides."""

    def joined_label(self, slides: Sequence[Prediction]) -> Prediction | None:
        """The one among a patient's labelled slides whose label is the patient's, if any is."""
        return slides[0] if len({slide.label for slide in slides}) == 1 else None

    @property
    def patient_rule(self) -> str:
        return "mean of the slides' values"


@dataclass(frozen=True)
class Scoring:
    """What the metrics count: slides or patients, and none that the model has learnt from."""

    scores: Scores
    level: Level = "slide"
    include_seen: bool = False
    cross_validated: bool = False

    def units(self, predictions: Sequence[Prediction]) -> list[Prediction]:
        """The slides or patients that have an answer and may count."""
        rows = [row for row in predictions if row.answer and (self.include_seen or not row.seen)]
        if self.level == "slide":
            return rows
        return [self.joined(slides) for slides in grouped(rows, "patient").values()]

    def scored(self, predictions: Sequence[Prediction]) -> list[Prediction]:
        """The units that also have a label that can be scored."""
        return [row for row in self.units(predictions) if row.truth is not None]

    def unit_of(self, row: Prediction) -> str:
        return row.patient if self.level == "patient" else row.slide_id

    def joined(self, slides: Sequence[Prediction]) -> Prediction:
        """A patient's row: the first slide's id, the joint answer, and what the slides agree on."""

        answers = [slide.answer for slide in slides if slide.answer]
        labelled = self.scores.joined_label([slide for slide in slides if slide.label])
        return replace(
            slides[0],
            answer=self.scores.joined_answer(answers) if answers else None,
            site=agreed(slide.site for slide in slides) or "",
            fold=agreed(slide.fold for slide in slides) or "",
            label=labelled.label if labelled else "",
            truth=labelled.truth if labelled else None,
        )


def numbered(rows: Sequence[object], column: str) -> Indices:
    """Number each row's patient or site from 0."""
    names = [getattr(row, column) for row in rows]
    return np.unique(names, return_inverse=True)[1].astype(np.int64)


def agreed(values: Iterable[T | None]) -> T | None:
    """The one value of all that are given, if they do not differ."""
    given = set(filter(None, values))
    return given.pop() if len(given) == 1 else None


def mean_of_rows(rows: Sequence[tuple[float, ...]]) -> list[float]:
    """Equal rows give exactly their own values, so that no rounding breaks a tie."""
    return np.mean(rows if len(set(rows)) > 1 else rows[:1], axis=0).tolist()


def within_sites(
    sites: Indices, terms_of: Statistic, score_of: Callable[[Any], Values]
) -> Statistic:
    """A score of rows that are compared only within their site, which `sites` numbers.

    The sites' terms, such as their counts of pairs, are added up before the score is taken.
    """
    members = [np.flatnonzero(sites == site) for site in np.unique(sites)]

    def metric(counts: Values, truth: NDArray[Any], values: Values) -> Values:
        terms = sum(terms_of(counts[:, rows], truth[rows], values[rows]) for rows in members)
        return score_of(terms)

    return metric


class SiteAlone(NamedTuple):
    """The held-out score of a model that knows only the site, and the p of the site's effect."""

    value: float
    p: float


def site_alone(
    scores: Scores, truth: NDArray[Any], sites: Indices, patients: Indices
) -> SiteAlone | None:
    """Score the site as a predictor of the labels, or return None where that is undefined.

    Each row is predicted by the mean residuals of its site's patients in the other folds.
    Only rows of one fold are compared: across folds, a high label would lower its own prediction.
    A patient counts towards the site of their first row.
    """
    homes = sites[np.unique(patients, return_index=True)[1]]
    if len(np.unique(homes)) < 2:
        return None
    rng = np.random.default_rng(0)
    labels = sums_by(patients, scores.residuals(truth)) / np.bincount(patients)[:, None]
    folds = np.lexsort((rng.random(len(homes)), homes)).argsort() % _FOLDS
    predicted = np.zeros(labels.shape)
    for fold in range(_FOLDS):
        known = (folds != fold)[:, None]
        sums = sums_by(homes, known * (labels - labels.mean(0, where=known)))
        # One more patient with the average label keeps a tiny site from ranking first.
        means = sums / (sums_by(homes, known) + 1)
        predicted[folds == fold] = means[homes[folds == fold]]
    once = np.ones((1, len(patients)))
    value = scores.within(folds[patients])(once, truth, predicted[patients])[0]
    return None if np.isnan(value) else SiteAlone(float(value), _p_value(homes, labels, rng))


def _p_value(sites: Indices, labels: Values, rng: np.random.Generator) -> float:
    """A permutation test of the sum of squares between the sites, on one row for each patient."""
    sizes = np.bincount(sites).clip(1)[:, None]
    orders = [sites, *(rng.permutation(sites) for _ in range(_SHUFFLES))]
    between = np.array([(sums_by(order, labels) ** 2 / sizes).sum() for order in orders])
    return float(np.mean(between >= between[0] * (1 - 1e-9)))
