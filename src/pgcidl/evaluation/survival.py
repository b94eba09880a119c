"""Survival statistics. `outcomes` is (N, 2): each time, and 1 for an event or 0 for censoring.

statsmodels takes a second to import, so each function that needs it does that itself.
"""

import warnings
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtri

from pgcidl.evaluation.intervals import Estimate
from pgcidl.evaluation.metrics import Values

_Z = ndtri(0.975)
_MAX_LOG_ERROR = 50  # a larger standard error means that the ratio is 0 or infinite


class Curve(NamedTuple):
    """A Kaplan-Meier curve from time 0 to the last time, with the standard error of each step."""

    times: Values
    survival: Values
    errors: Values

    def at(self, time: ArrayLike) -> Values:
        return self.survival[np.searchsorted(self.times, time, "right") - 1]

    def estimate(self, time: float) -> Estimate:
        """The survival at a time, unless nobody was followed for that long."""
        step = np.searchsorted(self.times, time, "right") - 1
        value, reach = float(self.survival[step]), _Z * float(self.errors[step])
        if time > self.times[-1] and value > 0:
            return Estimate(value=None, ci=None)
        return Estimate(value=value, ci=[max(0, value - reach), min(1, value + reach)])


def kaplan_meier(outcomes: Values) -> Curve:
    from statsmodels.duration.survfunc import SurvfuncRight

    with np.errstate(all="ignore"):  # the error is undefined once nobody is left
        fit = SurvfuncRight(*outcomes.T)
    survival, errors = np.r_[1, fit.surv_prob], np.nan_to_num(np.r_[0, fit.surv_prob_se])
    times = np.r_[0, fit.surv_times, outcomes[:, 0].max()]
    return Curve(times, np.r_[survival, survival[-1]], np.r_[errors, errors[-1]])


def log_rank(outcomes: Values, in_group: NDArray[np.bool_]) -> float | None:
    """The log-rank statistic of one group against the rest, a χ² with one degree of freedom."""
    from statsmodels.duration.survfunc import survdiff

    if in_group.all() or not in_group.any() or not outcomes[:, 1].any():
        return None
    try:
        return float(survdiff(*outcomes.T, in_group.astype(int))[0])
    except np.linalg.LinAlgError:  # the groups were never at risk together
        return None


def hazard_ratio(outcomes: Values, predictor: ArrayLike) -> Estimate:
    """Cox's hazard ratio for one unit of `predictor` (N,), with Efron's handling of ties."""
    from statsmodels.duration.hazard_regression import PHReg

    undefined, column = Estimate(value=None, ci=None), np.asarray(predictor, float)[:, None]
    if not outcomes[:, 1].any() or not np.ptp(column):
        return undefined
    try:
        with warnings.catch_warnings(action="ignore"):  # that it diverges, which is checked below
            fit = PHReg(outcomes[:, 0], column, outcomes[:, 1], ties="efron").fit(disp=False)
    except np.linalg.LinAlgError:
        return undefined
    if not fit.bse[0] < _MAX_LOG_ERROR:
        return undefined
    value, *ci = np.exp(fit.params[0] + np.array([0, -_Z, _Z]) * fit.bse[0]).tolist()
    return Estimate(value=value, ci=ci)


def cumulative_hazard(outcomes: Values, times: ArrayLike, log_hazards: ArrayLike = 0) -> Values:
    """Breslow's baseline hazard up to each of `times`. Without log hazards it is Nelson-Aalen's."""
    steps, step_of = np.unique(outcomes[:, 0], return_inverse=True)
    leaving = np.bincount(step_of, np.exp(np.broadcast_to(log_hazards, len(outcomes))))
    hazards = np.bincount(step_of, outcomes[:, 1]) / leaving[::-1].cumsum()[::-1]
    return np.r_[0, hazards.cumsum()][np.searchsorted(steps, times, "right")]
