"""Slide vectors in one or two dimensions, and how far the classes part there."""

import warnings
from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np
from scipy import stats

from pgcidl.evaluation.metrics import Indices, Values

MIN_SLIDES = 6
_NEIGHBOURS = 15


@dataclass(frozen=True)
class Anova:
    f: float
    p: float
    eta_squared: float


def method() -> str:
    return "UMAP" if find_spec("umap") else "PCA"


def embedded(vectors: Values, dimensions: int) -> Values:
    """Reduce (N, D) to (N, dimensions) by UMAP or PCA, without any label."""
    if not np.ptp(vectors, axis=0).any():
        return np.zeros((len(vectors), dimensions))
    vectors = np.pad(vectors, [(0, 0), (0, 1)])  # so that vectors of one value fill a plane
    if method() == "PCA":
        scores, sizes, _ = np.linalg.svd(vectors - vectors.mean(0), full_matrices=False)
        return (scores * sizes)[:, :dimensions]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of its optional parts, and that a seed means one thread
        import umap

        neighbours = min(_NEIGHBOURS, len(vectors) - 1)
        reducer = umap.UMAP(neighbours, dimensions, init="pca", random_state=0)
        return reducer.fit_transform(vectors).astype(np.float64)


def one_way_anova(values: Values, truth: Indices) -> Anova | None:
    """One-way ANOVA, or None if undefined. η² is the share of variance between the classes."""
    groups = [values[truth == label] for label in np.unique(truth)]
    if len(groups) < 2 or not any(np.ptp(group) for group in groups):
        return None
    between = sum(len(group) * (group.mean() - values.mean()) ** 2 for group in groups)
    f, p = stats.f_oneway(*groups)
    return Anova(float(f), float(p), float(between / (len(values) * values.var())))
