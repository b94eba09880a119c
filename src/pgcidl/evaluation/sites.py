"""Confounding by site: scores that the site cannot help, and the score of the site alone."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pgcidl.evaluation.metrics import (
    Indices,
    Metric,
    Values,
    auc_pairs,
    mean_of_defined,
    ratio,
    sums_by,
)
from pgcidl.evaluation.number_metrics import c_index_pairs, correlation, sums_of_products

_FOLDS = 5
_SHUFFLES = 399


def within_sites(name: str, sites: Indices) -> Metric:
    """The `auc`, `c_index` or `pearson_r` of rows that are compared only within their site.

    `sites` numbers each row's site. The sites' pairs, or sums of products, are pooled. The score is
    undefined if no site has two rows to compare, and the AUC leaves out classes that have none.
    """
    terms_of, score_of = _POOLED[name]
    members = [np.flatnonzero(sites == site) for site in np.unique(sites)]

    def metric(counts: Values, truth: NDArray[Any], values: Values) -> Values:
        terms = sum(terms_of(counts[:, rows], truth[rows], values[rows]) for rows in members)
        return score_of(terms)

    return metric


def _pairs_by_class(counts: Values, truth: Indices, values: Values) -> Values:
    pairs = [auc_pairs(counts, truth == index, scores) for index, scores in enumerate(values.T)]
    return np.stack(pairs, axis=1)


_POOLED: dict[str, tuple[Metric, Callable[[Any], Values]]] = {
    "auc": (_pairs_by_class, lambda pairs: mean_of_defined(ratio(*pairs))),
    "c_index": (c_index_pairs, lambda pairs: ratio(*pairs)),
    "pearson_r": (sums_of_products, correlation),
}


class SiteAlone(NamedTuple):
    """The held-out score of a model that knows only the site, and the p of the site's effect."""

    value: float
    p: float


def site_alone(
    name: str, truth: NDArray[Any], residuals: Values, sites: Indices, patients: Indices
) -> SiteAlone | None:
    """Score the site as a predictor of the labels, or return None where that is undefined.

    Each row is predicted by the mean `residuals` (N, C) of its site's patients in the other folds.
    Only rows of one fold are compared: across folds, a high label would lower its own prediction.
    `name` is as in `within_sites`. A patient counts towards the site of their first row.
    """
    homes = sites[np.unique(patients, return_index=True)[1]]
    if len(np.unique(homes)) < 2:
        return None
    rng = np.random.default_rng(0)
    labels = sums_by(patients, residuals) / np.bincount(patients)[:, None]
    folds = np.lexsort((rng.random(len(homes)), homes)).argsort() % _FOLDS
    predicted = np.zeros(labels.shape)
    for fold in range(_FOLDS):
        known = (folds != fold)[:, None]
        sums = sums_by(homes, known * (labels - labels.mean(0, where=known)))
        # One more patient with the average label keeps a tiny site from ranking first.
        means = sums / (sums_by(homes, known) + 1)
        predicted[folds == fold] = means[homes[folds == fold]]
    once = np.ones((1, len(patients)))
    value = within_sites(name, folds[patients])(once, truth, predicted[patients])[0]
    return None if np.isnan(value) else SiteAlone(float(value), _p_value(homes, labels, rng))


def _p_value(sites: Indices, labels: Values, rng: np.random.Generator) -> float:
    """A permutation test of the sum of squares between the sites, on one row for each patient."""
    sizes = np.bincount(sites).clip(1)[:, None]
    orders = [sites, *(rng.permutation(sites) for _ in range(_SHUFFLES))]
    between = np.array([(sums_by(order, labels) ** 2 / sizes).sum() for order in orders])
    return float(np.mean(between >= between[0] * (1 - 1e-9)))
