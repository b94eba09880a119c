"""Detecting confounding by site: whether the site of a slide alone predicts its label."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pgcidl._console import Warnings
from pgcidl.dataset.tables.rows import Row

_NOTABLE_AUC, _SHUFFLES, _MAX_P_VALUE = 0.6, 400, 0.05


def warn_if_site_predicts_label(
    rows: Sequence[Row], warnings: Warnings, is_split_by_site: bool = False
) -> None:
    """Warn if the site alone predicts the label with a notable AUC.

    Many small sites predict any label, so the AUC must also pass a permutation test over patients.
    """
    rows = [row for row in rows if row.site]
    sites = np.unique([row.site for row in rows], return_inverse=True)[1]
    labels = np.unique([row.label for row in rows], return_inverse=True)[1]
    if not (sites.any() and labels.any()) or (auc := _auc(sites, labels)) < _NOTABLE_AUC:
        return
    _, firsts, patients = np.unique(
        [row.patient for row in rows], return_index=True, return_inverse=True
    )
    rng = np.random.default_rng(0)
    by_chance = [_auc(rng.permutation(sites[firsts])[patients], labels) for _ in range(_SHUFFLES)]
    if np.mean(np.greater_equal(by_chance, auc - 1e-9)) <= _MAX_P_VALUE:
        remedy = "Go by each site's own metrics, or test on other sites with --split-by site."
        if is_split_by_site:
            remedy = "Testing on other sites, as here, allows for that."
        warnings.add(
            f"The site alone predicts the label, with an AUC of {auc:.2f}. A model can reach that "
            f"from stain or scanner without looking at the tissue. {remedy}"
        )


def _auc(sites: NDArray[np.intp], labels: NDArray[np.intp]) -> float:
    """Mean one-against-rest AUC, where a slide's score is the class's share of its site."""
    counts = np.zeros((sites.max() + 1, labels.max() + 1))
    np.add.at(counts, (sites, labels), 1)
    sizes, aucs = counts.sum(1), []
    for own in counts.T:
        order = np.argsort(own / sizes.clip(1))
        positives, negatives = own[order], (sizes - own)[order]
        outranked = negatives.cumsum() - negatives / 2
        aucs.append(positives @ outranked / (positives.sum() * negatives.sum()))
    return float(np.mean(aucs))
