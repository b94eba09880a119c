"""How hospitals differ among the training slides, so that the metric can ignore it."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor


def site_covariance(means: Tensor, labels: Sequence[int], sites: Sequence[str]) -> Tensor:
    """The covariance (D, D) of each site's mean about its class's, from slides' `means` (n, D).

    Sites are compared within a class, so what marks the class is not taken for the site. Slides
    with the site "" are left out.
    """
    rows: dict[int, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for row, (label, site) in enumerate(zip(labels, sites, strict=True)):
        if site:
            rows[label][site].append(row)
    deviations = [means.new_zeros(0, means.shape[1])]
    for by_site in rows.values():
        centres = torch.stack([means[own].mean(0) for own in by_site.values()])
        deviations.append(centres - centres.mean(0))
    stacked = torch.cat(deviations).double()
    return stacked.T @ stacked / max(1, len(stacked))


def site_weights(labels: Sequence[int], sites: Sequence[str]) -> dict[tuple[int, str], float]:
    """The weight of a slide of each class and site: the site's size to the power −½.

    One large hospital must not define a class. Each class keeps its total weight.
    """
    sizes, totals = Counter(zip(labels, sites, strict=True)), Counter[int]()
    roots = defaultdict[int, float](float)
    for (label, _), size in sizes.items():
        totals[label] += size
        roots[label] += size**0.5
    return {key: size**-0.5 * totals[key[0]] / roots[key[0]] for key, size in sizes.items()}
