"""How a run's score holds up: on other folds, with fewer patients, and beside a simpler model."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from scipy.special import stdtrit

from pgcidl.evaluation.comparing import paired_difference
from pgcidl.evaluation.intervals import Estimate
from pgcidl.evaluation.scores import Scoring, numbered
from pgcidl.results.answers import Answer, Prediction

Answers = Mapping[str, Answer]  # by slide

PERMUTATIONS = 1000  # enough to show a p of 0.001, and quick enough for every run
_LUCKY_QUANTILE = 0.95
_LEAST_LUCK = 0.005  # less would not show in a score of two digits


@dataclass(frozen=True)
class Repeat:
    """One repeat, numbered from 1. It `is_new_split` unless an earlier one had its test sets."""

    number: int
    seed: int
    is_new_split: bool

    @property
    def name(self) -> str:
        return f"repeat-{self.number}"


@dataclass(frozen=True)
class Subset:
    """A point of the learning curve. `patients` is the mean number that trained a fold."""

    patients: int

    @property
    def name(self) -> str:
        return f"patients-{self.patients}"


@dataclass(frozen=True)
class Stability:
    """Scores other models' answers by the labels of a run's `rows`, whose main score is `score`."""

    scoring: Scoring
    rows: Sequence[Prediction]
    score: Estimate

    def of_repeats(
        self, repeats: Sequence[Repeat], answers: Mapping[str, Answers]
    ) -> dict[str, Any] | None:
        """Each repeat's headline scores, and the spread of the main one. The first is the run."""
        if not repeats:
            return None
        main = self.scoring.scores.main
        tables = [self.rows, *(self._answered(answers[repeat.name]) for repeat in repeats[1:])]
        rows = [
            {"repeat": repeat.number, "seed": repeat.seed, **self._headlines(table)}
            for repeat, table in zip(repeats, tables, strict=True)
        ]
        values = [row[main] for row in rows if row[main] is not None]
        return {
            "metric": main,
            "n": len(values),
            "n_splits": sum(repeat.is_new_split for repeat in repeats),
            "mean": statistics.fmean(values) if values else None,
            "sd": statistics.stdev(values) if len(values) > 1 else None,
            "range": [min(values), max(values)] if values else None,
            "first_is_lucky": rows[0][main] is not None and is_lucky(values[0], values[1:]),
            "rows": rows,
        }

    def of_subsets(
        self, subsets: Sequence[Subset], answers: Mapping[str, Answers]
    ) -> dict[str, Any] | None:
        """The learning curve, and the `gain` from its last point but one to the run itself."""
        if not subsets:
            return None
        main = self.scoring.scores.main
        *smaller, whole = subsets
        points = []
        for subset in smaller:
            scored = self.scoring.scored(self._answered(answers[subset.name]))
            score = self._estimate(scored)
            points.append({"training_patients": subset.patients, "n": len(scored), main: score})
        count = len(self.scoring.scored(self.rows))
        points.append({"training_patients": whole.patients, "n": count, main: self.score})
        gain = self._lead_over(answers[smaller[-1].name]) if smaller else None
        return {"metric": main, "points": points, "gain": gain}

    def of_mean_features(self, answers: Answers) -> dict[str, Any] | None:
        """The simpler model's main score, and the `difference`: the run's score less that."""
        scored = self.scoring.scored(self._answered(answers))
        if not scored:
            return None
        main = self.scoring.scores.main
        return {
            "metric": main,
            "n": len(scored),
            main: self._estimate(scored),
            "difference": self._lead_over(answers),
        }

    def _answered(self, answers: Answers) -> list[Prediction]:
        """The run's rows with these answers. A slide that failed in the run does not count."""
        usable = [row for row in self.rows if row.answer]
        return [replace(row, answer=answers.get(row.slide_id)) for row in usable]

    def _headlines(self, table: Sequence[Prediction]) -> dict[str, Any]:
        scores = self.scoring.scores
        rows = self.scoring.scored(table)
        found: dict[str, Any] = {"n": len(rows)} | dict.fromkeys(scores.headlines)
        for name in scores.headlines if rows else ():
            metric = scores.metrics[name]
            once = np.ones((1, len(rows)))
            value = float(metric.statistic(once, *scores.arrays(rows, metric.of_calls))[0])
            found[name] = None if math.isnan(value) else value
        return found

    def _estimate(self, scored: Sequence[Prediction]) -> Estimate:
        scores = self.scoring.scores
        return scores.estimate(scored, [scores.main])[scores.main]

    def _lead_over(self, answers: Answers) -> dict[str, Any] | None:
        """How much higher the run scores than these answers, on the slides that both have."""
        scoring = self.scoring
        scores = scoring.scores
        rows = scoring.scored([row for row in self.rows if row.slide_id in answers])
        if not rows:
            return None
        truth, values = scores.arrays(rows)
        _, others = scores.arrays(scoring.scored(self._answered(answers)))
        difference = paired_difference(
            scores.metrics[scores.main].statistic,
            truth,
            others,
            values,
            numbered(rows, "patient"),
            scoring.cross_validated,
            PERMUTATIONS,
        )
        return asdict(difference) if difference else None


def is_lucky(score: float, others: Sequence[float]) -> bool:
    """Whether a score tops the others, and by more than 1 in 20 further repeats would."""
    if len(others) < 2 or score <= max(others):
        return False
    spread = statistics.stdev(others) * math.sqrt(1 + 1 / len(others))
    limit = float(stdtrit(len(others) - 1, _LUCKY_QUANTILE)) * spread
    return score - statistics.fmean(others) > max(limit, _LEAST_LUCK)
