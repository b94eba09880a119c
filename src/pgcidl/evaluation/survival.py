"""Survival statistics. `outcomes` is (N, 2): each time, and 1 for an event or 0 for censoring.

statsmodels takes a second to import, so each function that needs it does that itself.
"""

import warnings
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import chdtrc

from pgcidl.evaluation.chance import LEVEL, Z, error_inflation, reach_from_p
from pgcidl.evaluation.intervals import Estimate, exact_interval
from pgcidl.evaluation.metrics import Indices, Values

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
