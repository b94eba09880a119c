"""How hospitals differ among the training slides, so that the metric can ignore it."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor


def site_covariance(means: Tensor, labels: Sequence[int], sites: Sequence[str]) -> Tensor:
    """The covariance (D, D) of each site's mean about its class's, from slides' `means` (n, D).

    Sites are compared within a class, so what marks the class is not taken for the site. A small
    site's mean differs mostly by chance, so a site counts by the root of its size, and what chance
    explains is taken off. Slides with the site "" are left out.
    """
    rows: dict[int, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for row, (label, site) in enumerate(zip(labels, sites, strict=True)):
        if site:
            rows[label][site].append(row)
    means = means.double()
    between, within = means.new_zeros(2, means.shape[1], means.shape[1])
    if not rows:
        return between
    total, by_chance, spare_slides = 0.0, 0.0, 0
    for by_site in rows.values():
        sizes = means.new_tensor([*map(len, by_site.values())])
        centres = torch.stack([means[own].mean(0) for own in by_site.values()])
        weights = sizes.sqrt()
        deviations = centres - weights @ centres / weights.sum()
        between += deviations.T * weights @ deviations
        rest = torch.cat([means[own] - means[own].mean(0) for own in by_site.values()])
        within += rest.T @ rest
        total, by_chance = total + float(weights.sum()), by_chance + float((weights / sizes).sum())
        spare_slides += len(rest) - len(sizes)
    variances, axes = torch.linalg.eigh(between - within * by_chance / max(1, spare_slides))
    return (axes * variances.clamp(min=0) / total) @ axes.T
