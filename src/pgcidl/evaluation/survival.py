"""The scores of survival. `outcomes` is (N, 2): each time, and 1 for an event or 0 for censoring.

statsmodels takes a second to import, so each function that needs it does that itself.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import chdtrc

from pgcidl._names import counted
from pgcidl._notices import Notice
from pgcidl.evaluation.chance import LEVEL, Z, error_inflation, reach_from_p
from pgcidl.evaluation.intervals import Estimate, Indices, Statistic, Values, exact_interval, ratio
from pgcidl.evaluation.scores import Metric, Scores, mean_of_rows, numbered, within_sites
from pgcidl.results.answers import Prediction, RiskAnswer

_COMPARED_AT_ONCE = 256
_FEW_EVENTS = 20
_CALIBRATION_GROUPS = 5
_SMALLEST_GROUP = 25
_MAX_LOG_ERROR = 50  # a larger standard error means that the ratio is 0 or infinite


class Curve(NamedTuple):
    """A Kaplan-Meier curve from time 0 to the last time, with the standard error of each step."""

    times: Values
    survival: Values
    errors: Values
    followed: Values  # each patient's time

    def at(self, time: ArrayLike) -> Values:
        return self.survival[np.searchsorted(self.times, time, "right") - 1]

    def estimate(self, time: float) -> Estimate:
        """The survival at a time with its log-log interval, unless nobody was followed so long."""
        step = np.searchsorted(self.times, time, "right") - 1
        value = float(self.survival[step])
        if time > self.times[-1] and value > 0:
            return Estimate(value=None, ci=None)
        if value in (0, 1):
            # Peto's effective size: the cohort that would leave as many at risk without censoring.
            at_risk = np.sum(self.followed >= min(time, self.times[-1]))
            size = float(at_risk / self.survival[self.survival > 0][-1] if value == 0 else at_risk)
            return Estimate(value=value, ci=exact_interval(value == 1, size))
        reach = Z * self.errors[step] / (value * -np.log(value))
        return Estimate(value=value, ci=(value ** np.exp([reach, -reach])).tolist())


class LogRank(TypedDict):
    """A χ² with one degree of freedom, and its p."""

    statistic: float
    p: float


def kaplan_meier(outcomes: Values) -> Curve:
    from statsmodels.duration.survfunc import SurvfuncRight

    with np.errstate(all="ignore"):  # the error is undefined once nobody is left
        fit = SurvfuncRight(*outcomes.T)
    survival = np.r_[1, fit.surv_prob]
    errors = np.nan_to_num(np.r_[0, fit.surv_prob_se])
    times = np.r_[0, fit.surv_times, outcomes[:, 0].max()]
    return Curve(times, np.r_[survival, survival[-1]], np.r_[errors, errors[-1]], outcomes[:, 0])


def log_rank(
    outcomes: Values, in_group: NDArray[np.bool_], cross_validated: bool
) -> LogRank | None:
    """The two-sided log-rank test of one group against the rest. Cross-validation halves its χ²."""
    from statsmodels.duration.survfunc import survdiff

    if in_group.all() or not in_group.any() or not outcomes[:, 1].any():
        return None
    try:
        usual = float(survdiff(*outcomes.T, in_group.astype(int))[0])
    except np.linalg.LinAlgError:  # the groups were never at risk together
        return None
    statistic = usual / error_inflation(cross_validated) ** 2
    return LogRank(statistic=statistic, p=float(chdtrc(1, statistic)))


def hazard_ratio(
    outcomes: Values,
    predictor: ArrayLike,
    cross_validated: bool,
    *,
    sites: Indices | None = None,
    p: float | None = None,
) -> Estimate:
    """Cox's hazard ratio for one unit of `predictor` (N,), with Efron's handling of ties.

    With `sites`, each has its own baseline hazard. The interval is Wald's, widened for
    cross-validation. If it disagrees with the `p` of the log-rank test, it is that test's instead.
    """
    from statsmodels.duration.hazard_regression import PHReg

    undefined = Estimate(value=None, ci=None)
    times, events = outcomes.T
    column = np.asarray(predictor, float)[:, None]
    if not events.any() or not np.ptp(column):
        return undefined
    try:
        with warnings.catch_warnings(action="ignore"):  # that it diverges, which is checked below
            fit = PHReg(times, column, events, strata=sites, ties="efron").fit(disp=False)
    except np.linalg.LinAlgError:
        return undefined
    if not fit.bse[0] < _MAX_LOG_ERROR:
        return undefined
    log_ratio = fit.params[0]
    reach = Z * fit.bse[0] * error_inflation(cross_validated)
    if p is not None and (p < LEVEL) != (abs(log_ratio) > reach):
        reach = reach_from_p(log_ratio, p)
    value, *ci = np.exp(log_ratio + np.array([0, -reach, reach])).tolist()
    return Estimate(value=value, ci=ci)


def cumulative_hazard(outcomes: Values, times: ArrayLike, log_hazards: ArrayLike = 0) -> Values:
    """Breslow's baseline hazard up to each of `times`. Without log hazards it is Nelson-Aalen's."""
    steps, step_of = np.unique(outcomes[:, 0], return_inverse=True)
    leaving = np.bincount(step_of, np.exp(np.broadcast_to(log_hazards, len(outcomes))))
    hazards = np.bincount(step_of, outcomes[:, 1]) / leaving[::-1].cumsum()[::-1]
    return np.r_[0, hazards.cumsum()][np.searchsorted(steps, times, "right")]


def c_index(counts: Values, truth: Values, values: Values) -> Values:
    """Harrell's C: of the pairs in which one had the event first, the share that ranks it higher.

    An event comes before a censoring at the same time, and two events at one time are no pair.
    Equal risks count half.
    """
    return ratio(*c_index_pairs(counts, truth, values))


def c_index_pairs(counts: Values, truth: Values, values: Values) -> Values:
    """The concordant and all pairs of `c_index`: (2, R)."""
    order = np.lexsort((-truth[:, 1], truth[:, 0]))
    steps = np.r_[0, np.diff(truth[order], axis=0).any(1).cumsum()]
    return _pairs(counts[:, order], steps, truth[order, 1] > 0, values[order, 0])


def _pairs(counts: Values, steps: Indices, events: NDArray[np.bool_], risks: Values) -> Values:
    """The concordant and all pairs (2, R) among rows in order of time. Tied rows share a step.

    Halving keeps the work at N log N.
    """
    if steps[0] == steps[-1]:
        return np.zeros((2, len(counts)))
    if len(steps) <= _COMPARED_AT_ONCE:
        is_pair = steps[events, None] < steps
        credit = (1 + np.sign(risks[events, None] - risks)) / 2
        tables = is_pair * credit, is_pair.astype(np.float64)
        return np.array([(counts @ table.T * counts[:, events]).sum(1) for table in tables])
    cut = int(np.searchsorted(steps, (steps[0] + steps[-1]) // 2, "right"))
    first = np.flatnonzero(events[:cut])
    later = cut + np.argsort(risks[cut:])
    below = np.pad(counts[:, later].cumsum(1), ((0, 0), (1, 0)))
    lower = np.searchsorted(risks[later], risks[first], "left")
    equal_too = np.searchsorted(risks[later], risks[first], "right")
    concordant = (counts[:, first] * (below[:, lower] + below[:, equal_too])).sum(1) / 2
    halves = (
        _pairs(counts[:, half], steps[half], events[half], risks[half])
        for half in (slice(cut), slice(cut, None))
    )
    return sum(halves, np.array([concordant, counts[:, first].sum(1) * below[:, -1]]))


@dataclass(frozen=True)
class SurvivalScores(Scores):
    """`horizon` is the time for which the answers give a chance of survival."""

    horizon: float

    metrics: ClassVar[Mapping[str, Metric]] = {
        "c_index": Metric(
            "C-index",
            c_index,
            "The C-index is the share of pairs in which the one with the earlier event has the "
            "higher risk: 0.5 is chance and 1 is perfect.",
            is_share=True,
        )
    }
    main = "c_index"
    compared = ("c_index",)

    def residuals(self, truth: Values) -> Values:
        """Each patient's events less those expected by that time."""
        return (truth[:, 1] - cumulative_hazard(truth, truth[:, 0]))[:, None]

    def within(self, sites: Indices) -> Statistic:
        return within_sites(sites, c_index_pairs, lambda pairs: ratio(*pairs))

    def why_undefined(self, rows: Sequence[Prediction]) -> str:
        return "no one had an event before another's time"

    def details(self, rows: Sequence[Prediction], cross_validated: bool) -> dict[str, Any]:
        if not rows:
            return {}
        outcomes, risks = self.arrays(rows)
        is_high = risks[:, 0] > 0
        test = log_rank(outcomes, is_high, cross_validated)
        p = test["p"] if test else None
        details = {
            "n_events": int(outcomes[:, 1].sum()),
            "risk_groups": {
                name: {"n": int(group.sum()), "n_events": int(outcomes[group, 1].sum())}
                for name, group in (("low", ~is_high), ("high", is_high))
            },
            "log_rank": test and {**test, "p_corrected": p},
            "hazard_ratio": hazard_ratio(outcomes, is_high, cross_validated, p=p),
            "hazard_ratio_per_sd": hazard_ratio(outcomes, risks[:, 0], cross_validated),
            "horizon": self.horizon,
            "calibration": self._calibration(rows, outcomes),
        }
        if len({row.site for row in rows} - {""}) > 1:
            known = np.array([bool(row.site) for row in rows])
            sites = numbered(rows, "site")[known]
            found = hazard_ratio(outcomes[known], is_high[known], cross_validated, sites=sites)
            details["hazard_ratio_within_sites"] = found
        return details

    def _calibration(self, rows: Sequence[Prediction], outcomes: Values) -> list[dict[str, Any]]:
        """The predicted and the observed survival at the horizon, in groups of equal size."""
        chances = np.array([vars(row.answer)["survival_at_horizon"] for row in rows])
        count = min(_CALIBRATION_GROUPS, max(1, len(rows) // _SMALLEST_GROUP))
        return [
            {
                "n": len(group),
                "predicted": float(chances[group].mean()),
                "observed": kaplan_meier(outcomes[group]).estimate(self.horizon),
            }
            for group in np.array_split(np.argsort(chances, kind="stable"), count)
        ]

    def notices(self, rows: Sequence[Prediction]) -> Iterator[Notice]:
        events = int(self.arrays(rows)[0][:, 1].sum())
        if events < _FEW_EVENTS:
            text = f"The scores rest on only {counted(events, 'event')}, so they are rough."
            yield Notice("few_events", text)

    def joined_answer(self, answers: Sequence[RiskAnswer]) -> RiskAnswer:
        return RiskAnswer.of(*mean_of_rows([(a.risk, a.survival_at_horizon) for a in answers]))
