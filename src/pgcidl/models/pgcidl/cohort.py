"""What PG-CIDL knows of its training slides: their labels, inner folds and hospitals."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from pgcidl.models.bag import Bag
from pgcidl.models.contract import LabelledBags
from pgcidl.models.pgcidl.samples import Sample, Sampler, sample_outlines
from pgcidl.models.training_set import Origin, folds_by_patient, folds_by_site

_NEGLIGIBLE = 1e-10  # beside the largest variance: it is rounding


@dataclass(frozen=True)
class Cohort:
    """B training slides: their `labels`, `sites` and inner `folds` (B,), and `means` (B, D).

    The tiles' second moment has the eigenvalues `variances` (D,), along the columns of `axes`.
    """

    labels: Tensor
    sites: Sequence[str]
    folds: Tensor
    means: Tensor
    variances: Tensor
    axes: Tensor
    has_positions: bool
    outlines: Sample | None
    _by_site: dict[tuple[str, ...], Tensor] = field(default_factory=dict)

    @classmethod
    def surveyed(cls, training: LabelledBags, sampler: Sampler) -> tuple[Self, Sample]:
        """The cohort and its first sample of tiles, from one pass. The sample gives the rest."""
        labels = []
        origins = []
        are_placed = []
        outlined = {}

        def bags() -> Iterator[Bag]:
            for number, (bag, label) in enumerate(training):
                labels.append(label)
                origins.append(bag.origin or Origin(str(number)))
                are_placed.append(bag.cells is not None or bag.tiles == 1)
                if bag.outline:
                    vectors = bag.scaled(bag.outline.vectors.to(bag.stored)).cpu()
                    outlined[number] = replace(bag.outline, vectors=vectors)
                yield bag

        tiles = sampler.draw(bags())
        variances, axes = torch.linalg.eigh(tiles.second_moment())
        cohort = cls(
            labels=torch.tensor(labels),
            sites=[origin.site for origin in origins],
            folds=torch.tensor(folds_by_site(origins, labels) or folds_by_patient(origins, labels)),
            means=tiles.by_slide(tiles.vectors),
            variances=variances.clamp(min=0),
            axes=axes,
            has_positions=all(are_placed),
            outlines=sample_outlines(outlined),
        )
        return cohort, tiles

    def weights(self, labels: Tensor, learns: Tensor, evens_sites: bool) -> Tensor:
        """Each slide's weight in each copy that `learns` (B, copies) from it, with a sum of 1.

        All classes of `labels` (B,) weigh the same, and a slide with the label -1 weighs nothing.
        """
        weights = (learns & (labels >= 0)[:, None]).float()
        if evens_sites:  # one large hospital must not define a class
            pairs = list(zip(labels.tolist(), self.sites, strict=True))
            sizes = Counter(pairs)
            weights = weights * torch.tensor([sizes[pair] for pair in pairs])[:, None].rsqrt()
        same_class = (labels[:, None] == labels.unique()).float()
        weights = weights / (same_class @ (same_class.T @ weights)).clamp(min=1e-12)
        return weights / weights.sum(0).clamp(min=1e-12)

    def site_directions(self, learns: Tensor) -> Tensor:
        """How sites differ (R, D) among the slides that a copy `learns` (B,) from."""
        pairs = zip(self.sites, learns.tolist(), strict=True)
        sites = tuple(site if is_learnt else "" for site, is_learnt in pairs)
        if sites not in self._by_site:
            self._by_site[sites] = site_directions(self.means, self.labels.tolist(), sites).float()
        return self._by_site[sites]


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
