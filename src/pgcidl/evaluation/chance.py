"""Whether held-out predictions are better than chance.

Cross-validation uses each pair of patients twice: each trains the model that tests the other. For a
model that is linear in the labels, that doubles a statistic's variance under chance. A test that
ignored this would call one meaningless result in six significant, in one direction or the other.
"""

import numpy as np
from scipy.special import chdtrc

from pgcidl.evaluation.metrics import Indices, Values

LEVEL = 0.05
_CROSS_VALIDATED_VARIANCE = 2


def p_value(chi_squared: float, *, is_better: bool, cross_validated: bool) -> float:
    """The two-sided p of a χ² with one degree of freedom, or 1 for a result worse than chance."""
    variance = _CROSS_VALIDATED_VARIANCE if cross_validated else 1
    return float(chdtrc(1, chi_squared / variance)) if is_better else 1.0


def p_against_chance(
    residuals: Values, values: Values, patients: Indices, cross_validated: bool
) -> float | None:
    """Test whether the ranks of `values` (N, C) rise with the labels' `residuals` (N, C).

    It is a score test whose variance is summed by patient. None if either side is constant.
    """
    ordered = np.sort(values, axis=0)
    ranks = [
        np.searchsorted(column, own, "left") + np.searchsorted(column, own, "right") - len(own)
        for column, own in zip(ordered.T, values.T, strict=True)
    ]
    terms = np.bincount(patients, (np.transpose(ranks) * residuals).sum(1))
    if not terms.any():
        return None
    total, variance = float(terms.sum()), float(terms @ terms)
    return p_value(total**2 / variance, is_better=total > 0, cross_validated=cross_validated)
