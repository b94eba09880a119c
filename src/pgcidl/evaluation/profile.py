"""Out-of-distribution detection: how unlike the training slides' features a slide's are."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from pgcidl.evaluation.intervals import Values

_AXES = 8
_SLIDES_AN_AXIS = 4
_MARGIN, _PERCENTILE = 2, 95  # new slides of the same kind lie a little further than validation's
_TINY = 1e-12


@dataclass(frozen=True)
class Profile:
    """A normal distribution of slides' mean features, in units of the tiles' `spread`.

    `axes` (k, D) are its main directions. The longer one is, the less an offset along it counts.
    """

    centre: Values
    spread: Values
    axes: Values

    def unlikeness(self, slide: Values) -> float:
        """The Mahalanobis distance of a slide's `moments`, scaled so that 1 is the threshold."""
        offset = (slide[0] - self.centre) / self.spread
        return float(np.sqrt(max(0, offset @ offset - np.square(self.axes @ offset).sum())))


def fit_profile(training: Sequence[Values], validation: Sequence[Values]) -> Profile | None:
    """Fit to each slide's `moments`. None if they are too few or too alike for a threshold."""
    if min(len(training), len(validation)) < 2:
        return None
    centre, squares = np.mean(training, axis=0)
    spread = np.sqrt((squares - centre**2).clip(0))
    spread = spread.clip(0.01 * spread.mean() + _TINY)
    offsets = (np.array([slide[0] for slide in training]) - centre) / spread
    profile = Profile(centre, spread, _main_axes(offsets))
    limit = _MARGIN * np.percentile([profile.unlikeness(s) for s in validation], _PERCENTILE)
    return replace(profile, spread=spread * limit) if limit > 0 else None


def _main_axes(offsets: Values) -> Values:
    """The first principal axes (k, D) of centred rows (N, D), as long as `Profile` wants them.

    The smaller Gram matrix gives them several times as fast as an SVD. PyTorch does the algebra,
    because its threads follow the runtime, while NumPy's would compete with the other folds.
    """
    rows = torch.from_numpy(offsets)
    is_wide = rows.shape[0] < rows.shape[1]
    variances, vectors = torch.linalg.eigh(rows @ rows.T if is_wide else rows.T @ rows)
    variances[variances < _TINY * variances[-1]] = 0  # which is only rounding
    others = len(variances) - min(_AXES, len(variances) // _SLIDES_AN_AXIS)
    main = variances[others:, None]
    rest = variances[:others].sum() / rows.shape[1] + _TINY
    leading = vectors[:, others:].T
    axes = leading @ rows if is_wide else leading * main.sqrt()
    return (axes / (main + rest).sqrt()).flip(0).contiguous().numpy()
