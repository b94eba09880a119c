"""How hospitals differ among the training slides, so that the metric can ignore it."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

_NEGLIGIBLE = 1e-10  # beside the largest variance: it is rounding


def site_directions(means: Tensor, labels: Sequence[int], sites: Sequence[str]) -> Tensor:
    """Rows F (R, D) such that FᵀF is the covariance of each site's mean about its class's.

    `means` (n, D) are the slides'. Sites are compared within a class, so what marks the class is
    not taken for the site. A small site's mean differs mostly by chance, so a site counts by the
    root of its size, and what chance explains is taken off. Slides with the site "" are left out.
    """
    rows: dict[int, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for row, (label, site) in enumerate(zip(labels, sites, strict=True)):
        if site:
            rows[label][site].append(row)
    means = means.double()
    if not rows:
        return means[:0]
    between = []
    within = []
    sizes: list[int] = []
    for by_site in rows.values():
        groups = [means[slides] for slides in by_site.values()]
        centres = torch.stack([group.mean(0) for group in groups])
        weights = means.new_tensor([*map(len, groups)]).sqrt()
        between.append(weights.sqrt()[:, None] * (centres - weights @ centres / weights.sum()))
        within += [group - centre for group, centre in zip(groups, centres, strict=True)]
        sizes += map(len, groups)
    by_chance = sum(size**-0.5 for size in sizes) / max(1, sum(sizes) - len(sizes))
    signs = means.new_tensor([1.0] * len(sizes) + [-by_chance] * sum(sizes))
    # The covariance lies in the span of the slides, which may be far fewer than the features.
    basis, parts = torch.linalg.qr(torch.cat(between + within).T)
    variances, axes = torch.linalg.eigh(parts * signs @ parts.T)
    is_real = variances > _NEGLIGIBLE * variances.abs().max()
    total = sum(size**0.5 for size in sizes)
    return (basis @ axes[:, is_real] * (variances[is_real] / total).sqrt()).T
