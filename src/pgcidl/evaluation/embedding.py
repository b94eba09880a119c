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


def one_way_anova(values: Values, truth: Indices) -> Anova | None:
    """One-way ANOVA, or None if undefined. η² is the share of variance between the classes."""
    groups = [values[truth == label] for label in np.unique(truth)]
    if len(groups) < 2 or not any(np.ptp(group) for group in groups):
        return None
    between = sum(len(group) * (group.mean() - values.mean()) ** 2 for group in groups)
    within = sum(len(group) * group.var() for group in groups)
    freedom = len(groups) - 1, len(values) - len(groups)
    f = (between / freedom[0]) / (within / freedom[1])
    return Anova(float(f), float(fdtrc(*freedom, f)), float(between / (between + within)))
