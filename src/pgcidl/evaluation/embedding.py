"""Slide vectors in a plane, and how far the classes part there."""

from dataclasses import dataclass

import numpy as np
from scipy.special import fdtrc

from pgcidl.evaluation.metrics import Indices, Values

MIN_SLIDES = 6


@dataclass(frozen=True)
class Anova:
    f: float
    p: float
    eta_squared: float


def principal_plane(vectors: Values) -> Values:
    """Reduce (N, D) to the first two principal components (N, 2), without any label.

    Libraries differ in the sign of an axis, so each is turned to have its farthest slide positive.
    """
    if not np.ptp(vectors, axis=0).any():
        return np.zeros((len(vectors), 2))
    vectors = np.pad(vectors, [(0, 0), (0, 1)])  # so that vectors of one value fill a plane
    scores, sizes, _ = np.linalg.svd(vectors - vectors.mean(0), full_matrices=False)
    plane = scores[:, :2] * sizes[:2]
    return plane * np.sign(plane[np.abs(plane).argmax(0), [0, 1]])


def one_way_anova(values: Values, truth: Indices, patients: Indices) -> Anova | None:
    """One-way ANOVA, or None if undefined. η² is the share of variance between the classes.

    A patient's slides of one class are not independent, so F and p count only their mean.
    """
    units, unit_of = np.unique(patients * (truth.max() + 1) + truth, return_inverse=True)
    means = np.bincount(unit_of, values) / np.bincount(unit_of)
    classes = len(np.unique(truth))
    between, within = _sums_of_squares(means, units % (truth.max() + 1))
    if classes < 2 or not within:
        return None
    freedom = classes - 1, len(units) - classes
    f = (between / freedom[0]) / (within / freedom[1])
    between, within = _sums_of_squares(values, truth)
    return Anova(f, float(fdtrc(*freedom, f)), between / (between + within))


def _sums_of_squares(values: Values, truth: Indices) -> tuple[float, float]:
    """The sums of squares between and within the classes."""
    groups = [values[truth == label] for label in np.unique(truth)]
    between = sum(len(group) * (group.mean() - values.mean()) ** 2 for group in groups)
    within = sum(len(group) * group.var() for group in groups if np.ptp(group))
    return float(between), float(within)
